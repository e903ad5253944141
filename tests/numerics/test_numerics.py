"""The JIT compiler, the SIMD functions and the thread pool."""

import re
import threading
import weakref

import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from refl1d_ml.numerics import compilation_message
from refl1d_ml.numerics.jit import compiled, compiled_without_allocation, compute_cache_key, inlined
from refl1d_ml.numerics.parallel import limit_blas_threads, map_chunks
from refl1d_ml.numerics.simd import SIMD_WIDTH, asinh, exp, imag, load, make_complex, real, sqrt, store

KERNEL_SOURCE = """
SCALE, OFFSET, TABLE, RECORD, UNUSED = 2.0, 1, np.arange(3), np.dtype([("a", "i4")]), 5

@inlined
def add_offset(x):
    return x + OFFSET

def kernel(x):
    return SCALE * add_offset(x) + TABLE[1] + RECORD.itemsize + 7
"""


def compute_key(source):
    namespace = {"np": np, "inlined": inlined}
    exec(source, namespace)
    return compute_cache_key(namespace["kernel"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.0", "2.5"),
        (", 1,", ", 2,"),
        ("arange(3)", "ones(3)"),
        ("i4", "f8"),
        ("x + OFFSET", "x - OFFSET"),
        ("7", "8"),
    ],
)
def test_cache_key_changes_with_each_frozen_value(old, new):
    assert compute_key(KERNEL_SOURCE.replace(old, new)) != compute_key(KERNEL_SOURCE)


def test_cache_key_ignores_unused_values():
    assert compute_key(KERNEL_SOURCE.replace(", 5", ", 6")) == compute_key(KERNEL_SOURCE)


@inlined
def get_row(matrix, index):
    return matrix[min(index, len(matrix) - 1)]


@inlined
def sum_row(matrix, index):
    total = 0.0
    for value in matrix[index]:
        total += max(value, 0)
    return total


@compiled_without_allocation
def sum_first_row(matrix):
    return sum_row(matrix, 0)


@compiled
def sum_temporary_rows(matrix):
    row = get_row(matrix.copy(), 7)
    return sum_row(matrix.copy(), 0) + row[0]


@compiled
def get_last_row(matrix):
    return get_row(matrix, 7)


@pytest.mark.parametrize(
    ("kernel", "expected"), [(sum_first_row, 2.0), (sum_temporary_rows, 5.0), (get_last_row, [3.0, 4.0])]
)
def test_arrays_live_exactly_as_long_as_they_are_referenced(kernel, expected):
    kernel(np.ones((2, 2)))
    matrix = np.array([[-1.0, 2.0], [3.0, 4.0]])
    reference, result = weakref.ref(matrix), kernel(matrix)
    del matrix
    assert (reference() is not None) == isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, expected)
    del result
    assert reference() is None


@compiled
def shift_right(vector):
    vector[1:] = vector[:-1]


@compiled
def sum_selected_rows(matrix, indices):
    return sum_row(matrix[indices], 0)


def test_kernels_may_allocate_implicitly():
    vector = np.arange(4.0)
    shift_right(vector)
    assert vector.tolist() == [0, 0, 1, 2]
    assert sum_selected_rows(np.arange(6.0).reshape(3, 2), np.array([2, 0])) == 9


@pytest.mark.parametrize(("decorator", "has_counting"), [(compiled, True), (compiled_without_allocation, False)])
def test_kernel_without_allocation_has_no_reference_counting(decorator, has_counting):
    def sum_alternating_rows(first, second):
        total, matrix = 0.0, first
        for index in range(len(first)):
            total += sum_row(matrix, index)
            matrix = first if total > 1 else second
        return total

    kernel = numba.jit(**decorator(sum_alternating_rows).targetoptions)(sum_alternating_rows)  # not from the cache
    assert kernel(np.ones((2, 1)), np.zeros((2, 1))) == 1
    (code,) = kernel.inspect_llvm().values()
    assert bool(re.search(r"call void @NRT_incref|atomicrmw add", code)) == has_counting


def test_compilation_is_reported_once_and_only_for_kernels_of_the_fitter(monkeypatch):
    monkeypatch.setattr(compilation_message._CompilationListener, "has_reported", False)
    messages = []
    for module_name, expected_count in ((__name__, 0), ("refl1d_ml", 1), ("refl1d_ml", 1)):
        namespace = {"__name__": module_name}
        exec("def kernel(): return 1", namespace)
        with compilation_message.report_compilation(messages.append):
            numba.njit(namespace["kernel"])()
        assert messages == [compilation_message.MESSAGE] * expected_count


@compiled
def evaluate_functions(x, y, out):
    for i in range(0, len(x), SIMD_WIDTH):
        z = make_complex(load(x, (i,)), load(y, (i,)))
        store(out, (0, i), real(exp(z)))
        store(out, (1, i), imag(exp(z)))
        store(out, (2, i), real(sqrt(z)))
        store(out, (3, i), imag(sqrt(z)))
        store(out, (4, i), asinh(1000 * real(z)))


def test_simd_functions_match_numpy():
    x, y = np.random.default_rng(0).uniform([-15, 1e-3], [15, 20], (4096, 2)).T.astype(np.float32, order="C")
    out = np.empty((5, len(x)), np.float32)
    evaluate_functions(x, y, out)
    z = x + 1j * y.astype(float)
    np.testing.assert_allclose(out[0] + 1j * out[1], np.exp(z), rtol=1e-5)
    np.testing.assert_allclose(out[2] + 1j * out[3], np.sqrt(z), rtol=1e-6)
    np.testing.assert_allclose(out[4], np.arcsinh(1000 * z.real), rtol=2e-6)


def test_chunks_cover_the_range_in_order():
    chunks = map_chunks(lambda chunk: list(range(100))[chunk], 100, 7, 3)
    assert max(map(len, chunks)) <= 7
    assert np.concatenate(chunks).tolist() == list(range(100))


def test_exception_in_a_worker_thread_reaches_the_caller():
    barrier = threading.Barrier(2, timeout=30)

    def fail_in_worker(chunk):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        map_chunks(fail_in_worker, 2, 1, 2)


def test_overlapping_blas_limits_restore_the_thread_count():
    def get_thread_counts():
        return {item["num_threads"] for item in threadpool_info() if item["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)  # as when the fit that began first ends first
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}
