"""2×2 complex matrices in the workspace (slab, row, 2 × SIMD_WIDTH) of the polarized kernel, row by row.

The adjoint sweep keeps its state in the workspace of the last two slabs, which belong to no stack.
"""

from refl1d_ml.arrays import FloatArray
from refl1d_ml.numerics.jit import inlined
from refl1d_ml.numerics.simd import SIMD_WIDTH, SimdVector, load, load_complex, store

type Matrix = tuple[int, int]  # the slab and the first row

WORKSPACE_ROW_COUNT = 38
# Rows of the last slab. The amplitude of a cross-section changes by (LEFT · dY · RIGHT)[reflected, incident], and its R
# by the real part of that times GRAD_AMPLITUDE. GRAD_K is by cross-section and then by spin.
LEFT, RIGHT, GRAD_AMPLITUDE, GRAD_KINETIC, GRAD_K = range(0, 20, 4)


@inlined
def load_element(workspace: FloatArray, slab: int, row: int) -> SimdVector:
    """With constant strides, the compiler folds the rows into the addresses."""
    return load_complex(workspace, (0, 0, (slab * WORKSPACE_ROW_COUNT + row) * 2 * SIMD_WIDTH))


@inlined
def load_real(workspace: FloatArray, slab: int, row: int) -> SimdVector:
    return load(workspace, (0, 0, (slab * WORKSPACE_ROW_COUNT + row) * 2 * SIMD_WIDTH))


@inlined
def store_element(workspace: FloatArray, slab: int, row: int, value: SimdVector) -> None:
    store(workspace, (0, 0, (slab * WORKSPACE_ROW_COUNT + row) * 2 * SIMD_WIDTH), value)


@inlined
def multiply_matrices(workspace: FloatArray, first: Matrix, second: Matrix, out: Matrix) -> None:
    """`out` may be `first`."""
    for row in range(0, 4, 2):
        a, b = load_element(workspace, first[0], first[1] + row), load_element(workspace, first[0], first[1] + row + 1)
        for column in range(2):
            product = a * load_element(workspace, second[0], second[1] + column)
            product += b * load_element(workspace, second[0], second[1] + 2 + column)
            store_element(workspace, out[0], out[1] + row + column, product)


@inlined
def invert_matrix(workspace: FloatArray, matrix: Matrix, out: Matrix) -> None:
    slab, row = matrix
    a, b = load_element(workspace, slab, row), load_element(workspace, slab, row + 1)
    c, d = load_element(workspace, slab, row + 2), load_element(workspace, slab, row + 3)
    scale = 1 / (a * d - b * c)
    store_element(workspace, out[0], out[1], d * scale)
    store_element(workspace, out[0], out[1] + 1, -b * scale)
    store_element(workspace, out[0], out[1] + 2, -c * scale)
    store_element(workspace, out[0], out[1] + 3, a * scale)
