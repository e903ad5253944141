"""numba decorators: cached on disk, without the GIL, and without run-time checks."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, cast

import numba
import numpy as np

if numba.version_info.short <= (0, 68):  # the pipeline depends on numba's internals, so raise this after a test run
    from refl1d_ml.numerics.jit_pipeline import CalleeDispatcher, Pipeline, accelerate_compilation
else:
    from contextlib import nullcontext as accelerate_compilation  # type: ignore[assignment]

    from numba.core.compiler import Compiler as Pipeline  # type: ignore[assignment]
    from numba.core.registry import CPUDispatcher as CalleeDispatcher  # type: ignore[assignment]

__all__ = ["FAST_MATH", "accelerate_compilation", "compiled", "compute_cache_key", "inlined"]

# No "nnan" or "ninf": a NaN must reach the caller, which rejects that point.
FAST_MATH = ("contract", "arcp", "nsz")
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {*FAST_MATH, "reassoc"},
}
_CODEGEN_SOURCES = b"".join(
    Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "jit_pipeline.py", "simd_codegen.py", "simd.py")
)


class _InlinedFunction(CalleeDispatcher):
    def __call__(self, *args: Any) -> Any:
        return self.py_func(*args)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. Its constants and callees must be defined before it."""
    # numba invalidates a cache only when the function's own file changes, but names the cache after __qualname__.
    function.__qualname__ += "_" + compute_cache_key(function)
    return cast(Function, numba.njit(cache=True, pipeline_class=Pipeline, **_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiled callers inline `function`, and Python callers run it as Python."""
    options: dict[str, Any] = {"nopython": True, "no_cpython_wrapper": True, "forceinline": True, **_OPTIONS}
    return cast(Function, _InlinedFunction(function, targetoptions=options, pipeline_class=Pipeline))


def compute_cache_key(function: Any) -> str:
    """A hash of everything that numba freezes into `function`: global constants, callees and the code generator."""
    frozen = "\n".join(_iter_frozen_values(function.__code__, function.__globals__, set()))
    return hashlib.sha256(_CODEGEN_SOURCES + frozen.encode()).hexdigest()[:8]


def _iter_frozen_values(code: CodeType, namespace: dict[str, Any], visited: set[CodeType]) -> Iterator[str]:
    if code in visited:
        return
    visited.add(code)
    yield code.co_code.hex() + repr(code.co_names)
    values = [*code.co_consts, *(namespace.get(name) for name in code.co_names)]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if module.__name__.startswith("refl1d_ml."):
            values += [vars(module).get(name) for name in code.co_names]
    for value in values:
        if isinstance(value, CodeType):
            yield from _iter_frozen_values(value, namespace, visited)
        elif isinstance(value, numba.core.dispatcher.Dispatcher):
            yield from _iter_frozen_values(value.py_func.__code__, value.py_func.__globals__, visited)
        elif isinstance(value, np.ndarray):
            yield value.tobytes().hex()
        elif isinstance(value, int | float | complex | tuple | slice | np.number | np.dtype):
            yield repr(value)
