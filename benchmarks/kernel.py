"""The scalar kernel beside refl1d's and refnx's, and beside the core's arithmetic peak. One thread each."""

import timeit
from collections.abc import Callable

import numpy as np
from common import compute_geometric_mean, print_table
from refl1d.names import SLD, Experiment, FitProblem, QProbe, Stack
from refl1d.sample.reflectivity import reflectivity
from refnx.reflect._creflect import abeles

from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.backends.kernels import parratt_scalar
from refl1d_ml.forward.backends.kernels.passes import allocate_workspace
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.numerics.jit import compiled
from refl1d_ml.numerics.simd import SIMD_WIDTH, allocate_aligned, load, store

SIZES = [(1, 128), (3, 400), (10, 256), (30, 500), (100, 512)]  # layers, points
BATCH_SIZE = 64
# Additions and multiplications for one point and one rough interface: the wavevector 10, the Fresnel term 20,
# its roughness factor 52, the phase 40, and the recursion 27.
OPERATION_COUNT = 149
ACCUMULATOR_COUNT = 12


def measure_min_time(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=25))


@compiled
def run_multiply_adds(memory: FloatArray, iteration_count: int) -> None:
    x = load(memory, (0, 0))
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    g, h, i, j, k, m = x - 1, x - 2, x - 3, x - 4, x - 5, x - 6
    y = load(memory, (1, 0))
    for _ in range(iteration_count):
        a, b, c, d, e, f = a * x + y, b * x + y, c * x + y, d * x + y, e * x + y, f * x + y
        g, h, i, j, k, m = g * x + y, h * x + y, i * x + y, j * x + y, k * x + y, m * x + y
    store(memory, (2, 0), a + b + c + d + e + f + g + h + i + j + k + m)


def measure_kernels(layer_count: int, point_count: int) -> list[float]:
    """Nanoseconds for a point and an interface: the kernel, the kernel with all derivatives, refl1d, refnx."""
    slabs = [SLD(f"layer {index}", rho=4, irho=0.01)(100, 5) for index in range(layer_count + 1)] + [SLD("air")()]
    for slab in slabs[:-1]:
        slab.interface.range(1, 10)
    for slab in slabs[1:-1]:
        slab.thickness.range(10, 300)
        slab.material.rho.range(0, 9)
    q = np.linspace(0.005, 0.3, point_count)
    experiment = Experiment(sample=Stack(slabs), probe=QProbe(q, 0 * q))
    evaluator = build_evaluator(FitProblem(experiment), threads=1, needs_data=False)
    packed, batch = evaluator.packed.passes, evaluator.space.sample_uniform(BATCH_SIZE, np.random.default_rng(0))
    workspace = allocate_workspace(len(packed.slabs), is_canted=False)

    def time_kernel(row_count: int, count: int) -> float:
        values, tangents = evaluator.program.run(batch[:count], derivatives=row_count > 1)
        out = allocate_aligned((count, row_count, packed.output_length))
        arguments = (values, tangents, packed.scalar_passes, packed.slabs, packed.slices, packed.nodes, workspace, out)
        return measure_min_time(lambda: parratt_scalar.add_reflectivity(*arguments)) / count

    stacks = []
    for values in evaluator.space.denormalize(batch[:8]):
        evaluator.problem.setp(values)
        stacks.append(np.array(experiment.slabs())[:, ::-1].copy())  # thickness, roughness, rho, irho; air first
    tables = [stack[[0, 2, 3, 1]].T.copy() for stack in stacks]
    np.testing.assert_allclose(
        evaluator.compute_reflectivity(batch[:1])[0, :point_count], abeles(q, tables[0]), rtol=0.02
    )
    refl1d_time = measure_min_time(
        lambda: [reflectivity(q / 2, w, rho, irho, sigma[1:]) for w, sigma, rho, irho in stacks]
    )
    refnx_time = measure_min_time(lambda: [abeles(q, table, threads=1) for table in tables])
    seconds = [
        time_kernel(1, BATCH_SIZE),
        time_kernel(1 + evaluator.space.coordinate_count, evaluator.preferred_batch_size),
        refl1d_time / len(stacks),
        refnx_time / len(stacks),
    ]
    return [1e9 * time / point_count / (layer_count + 1) for time in seconds]


def main() -> None:
    times = [measure_kernels(*size) for size in SIZES]
    rows = [
        [
            *size,
            f"{value_time:.2f}",
            f"{jacobian_time:.2f}",
            f"{refl1d_time:.0f} ({refl1d_time / value_time:.0f}×)",
            f"{refnx_time:.0f} ({refnx_time / value_time:.0f}×)",
        ]
        for size, (value_time, jacobian_time, refl1d_time, refnx_time) in zip(SIZES, times, strict=True)
    ]
    print_table(["Layers", "Points", "Kernel (ns)", "With derivatives", "refl1d", "refnx"], rows)
    ratios = [compute_geometric_mean(row[peer] / row[0] for row in times) for peer in (2, 3)]
    print("Geometric mean: {:.0f}× refl1d, {:.0f}× refnx".format(*ratios))
    memory, iteration_count = np.full((3, SIMD_WIDTH), 0.5, np.float32), 1_000_000
    seconds = measure_min_time(lambda: run_multiply_adds(memory, iteration_count))
    peak = 2e-9 * SIMD_WIDTH * ACCUMULATOR_COUNT * iteration_count / seconds
    throughput = OPERATION_COUNT / times[-1][0]
    print(f"{throughput:.0f} GFLOP/s at 100 layers: {throughput / peak:.0%} of the multiply-add peak, {peak:.0f}")


if __name__ == "__main__":
    main()
