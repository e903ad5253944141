"""numba decorators: cached on disk, without the GIL, and without run-time checks."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.extending import is_jitted, register_jitable

# No "nnan" or "ninf": a NaN must reach the caller, which rejects that point.
FAST_MATH = ("contract", "arcp", "nsz")
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {*FAST_MATH, "reassoc"},
}
_CODEGEN_SOURCES = b"".join(
    Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "simd_codegen.py", "simd.py")
)
_inlined_functions: set[Callable[..., Any]] = set()


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function that Python calls. Its constants and callees must be defined before it."""
    # numba invalidates a cache only when the function's own file changes, but names the cache after __qualname__.
    function.__qualname__ += "_" + compute_cache_key(function, options)
    return cast(Function, numba.njit(cache=True, **_OPTIONS, **options)(function))


def compiled_without_allocation[Function: Callable[..., Any]](function: Function) -> Function:
    """As `compiled`, for a function that neither allocates nor returns an array, and so needs no reference counting.

    numba would count references, with atomic instructions, for each view and each call. Callees inherit the option.
    """
    return compiled(function, _nrt=False)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiled callers inline `function`, and Python callers run it as Python."""
    _inlined_functions.add(function)
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def compute_cache_key(function: Any, options: object = None) -> str:
    """A hash of everything that numba freezes into `function`: global constants, callees and the code generator."""
    frozen = "\n".join(_iter_frozen_values(function.__code__, function.__globals__, set()))
    return hashlib.sha256(_CODEGEN_SOURCES + f"{options}{frozen}".encode()).hexdigest()[:8]


def _iter_frozen_values(code: CodeType, namespace: dict[str, Any], visited: set[CodeType]) -> Iterator[str]:
    if code in visited:
        return
    visited.add(code)
    yield code.co_code.hex() + repr(code.co_names)
    values: list[Any] = [*code.co_consts, *(namespace.get(name) for name in code.co_names)]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if module.__name__.startswith("refl1d_ml."):
            values += [vars(module).get(name) for name in code.co_names]
    for value in values:
        if isinstance(value, CodeType):
            yield from _iter_frozen_values(value, namespace, visited)
        elif is_jitted(value) or (isinstance(value, FunctionType) and value in _inlined_functions):
            callee: Any = getattr(value, "py_func", value)
            yield from _iter_frozen_values(callee.__code__, callee.__globals__, visited)
        elif isinstance(value, np.ndarray):
            yield value.tobytes().hex()
        elif isinstance(value, int | float | complex | tuple | slice | np.number | np.dtype):
            yield repr(value)
