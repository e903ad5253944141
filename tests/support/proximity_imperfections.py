"""Bi₂Se₃/EuS with imperfections that the fitted model lacks, simulated by refl1d with realistic counting statistics.

The imperfections are written independently of the package's own, with finer slices and other ranges.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from refl1d.names import SLD, Experiment, FitProblem, Magnetism, PolarizedQProbe, QProbe, air
from refl1d.sample.reflectivity import convolve

from refl1d_ml import add_proximity_layer, magnetize

MODELED = (
    *("gradient", "interlayer", "dead layer", "smeared edge", "absorption", "host density"),
    *("polarization", "scale", "background", "resolution", "misalignment", "spin offset", "footprint"),
)
HELD_OUT = "surface layer"  # no hypothesis has it, and it played no part in development
MAX_THICKNESS, MAX_RHO_M = 30.0, 0.4  # of the layer: Å and 1e-6/Å²
Q = np.geomspace(0.011, 0.133, 130)  # 1/Å
RELATIVE_RESOLUTION = 0.0215  # 1σ
BACKGROUND = 3e-7


def build_probe(curves: Any) -> PolarizedQProbe:
    """`curves` has R and dR for spin down and for spin up."""
    down, up = (QProbe(Q, RELATIVE_RESOLUTION * Q, R=r, dR=dr, background=BACKGROUND) for r, dr in curves)
    return PolarizedQProbe([down, None, None, up])


def build_true_sample(imperfections: Collection[str], thickness: float, rho_m: float, rng: np.random.Generator) -> Any:
    host_thickness, roughness, host_rho = rng.uniform(85, 105), rng.uniform(2, 7), 2.57 * rng.uniform(0.9, 1.1)
    sample = SLD("sapphire", rho=5.67)(0, 3)
    # A density that changes linearly by 5 to 15% through the host.
    change = draw_signed(0.05, 0.15, rng) * ("host density" in imperfections)
    depths = np.linspace(-1, 0, 6) if change else [0.0]
    for depth in depths:
        slab = SLD("host", rho=host_rho * (1 + change * depth))
        sample = sample | slab(host_thickness / len(depths), host_thickness / 20 if depth < 0 else 1)
    sample = sample | SLD("layer", rho=host_rho)(thickness, roughness, magnetism=Magnetism(rhoM=rho_m))
    if "interlayer" in imperfections:
        sample = sample | SLD("interlayer", rho=rng.uniform(3, 4))(rng.uniform(3, 6), roughness)

    # A magnetization that changes by 8 to 25% through the magnet, in 3 to 10 smooth steps.
    change = draw_signed(0.08, 0.25, rng) * ("gradient" in imperfections)
    magnet, strength = SLD("EuS", rho=1.9 * rng.uniform(0.9, 1.1), irho=0.31), rng.uniform(2.5, 3.5)
    if "absorption" in imperfections:
        magnet.irho.value *= 1 + draw_signed(0.05, 0.25, rng)
    slice_count = rng.integers(4, 12) if change else 1
    width = rng.uniform(48, 72) / slice_count
    slices = [
        magnet(width, 0.4 * width, magnetism=Magnetism(rhoM=strength * (1 + change * depth)))
        for depth in np.linspace(-0.5, 0.5, slice_count)
    ]
    slices[-1].interface.value = rng.uniform(4, 10)
    slices[0].magnetism.dead_below.value = 1e-3  # refl1d ignores the width of an edge that touches another
    if "dead layer" in imperfections:
        sides = [slices[0].magnetism.dead_below, slices[-1].magnetism.dead_above]
        for dead in [sides[:1], sides[1:], sides][rng.integers(3)]:
            dead.value = min(rng.uniform(2, 10), 0.9 * width)
    if "smeared edge" in imperfections:
        slices[0].magnetism.interface_below = sample[-1].interface + rng.uniform(2, 8)
    for layer in slices:
        sample = sample | layer
    sample = sample | SLD("cap", rho=3.9)(rng.uniform(85, 115), rng.uniform(6, 12))
    if HELD_OUT in imperfections:  # adsorbed water and hydrocarbons
        sample = sample | SLD("surface", rho=rng.uniform(0.3, 1.5))(rng.uniform(8, 25), rng.uniform(4, 8))
    return sample | air


def draw_signed(low: float, high: float, rng: np.random.Generator) -> float:
    return rng.choice([-1, 1]) * rng.uniform(low, high)


def compute_true_curves(sample: Any, imperfections: Collection[str], rng: np.random.Generator) -> np.ndarray:
    """(spin, datum): R without background, at the true Q and with the true resolution."""
    q, dq, grid = np.array([Q, Q]), RELATIVE_RESOLUTION * Q, None
    if "resolution" in imperfections:  # wrong by 5 to 25%, or σ confused with the FWHM; and a converged integral
        dq *= 1 + draw_signed(0.05, 0.25, rng) if rng.random() < 0.8 else 2.355 ** rng.choice([-1, 1])
        grid = np.geomspace(0.7 * Q[0], 1.25 * Q[-1], 1000)
    if "misalignment" in imperfections:  # at one wavelength, or in time of flight
        q += draw_signed(1e-4, 6e-4, rng) if rng.random() < 0.7 else draw_signed(0.003, 0.015, rng) * Q
    if "spin offset" in imperfections:
        q[0] += draw_signed(2e-5, 1e-4, rng)
    curves = []
    for cross_section, spin_q in zip((0, 3), q, strict=True):
        nodes = spin_q if grid is None else grid
        probe = PolarizedQProbe([QProbe(nodes, 0 * nodes), None, None, QProbe(nodes, 0 * nodes)])
        _, r = Experiment(sample=sample, probe=probe).reflectivity(resolution=False)[cross_section]
        curves.append(convolve(nodes, r, spin_q, dq))
    return np.array(curves)


def simulate_curves(sample: Any, imperfections: Collection[str], rng: np.random.Generator) -> list[Any]:
    curves = compute_true_curves(sample, imperfections, rng)
    if "footprint" in imperfections:  # corrected for a sample whose length is wrong by 5 to 20%
        limit = rng.uniform(0.013, 0.04)  # 1/Å: the Q above which the sample intercepts the whole beam
        curves *= np.minimum(Q / limit, 1) / np.minimum(Q / limit / (1 + draw_signed(0.05, 0.2, rng)), 1)
    if "polarization" in imperfections:
        polarizer, flipper = rng.uniform(0.95, 1, 2)
        polarization = np.array([[polarizer * (2 * flipper - 1)], [polarizer]])
        curves += (1 - polarization) / 2 * (curves[::-1] - curves)
    curves *= 1 + rng.uniform(-0.03, 0.03, (2, 1)) * ("scale" in imperfections)
    curves += BACKGROUND * 3 ** (rng.uniform(-1, 1, (2, 1)) * ("background" in imperfections))
    errors = curves * np.hypot(0.006, np.sqrt(2e-7 / curves))
    return list(zip(rng.normal(curves, errors), errors, strict=True))


def build_problem(curves: Any) -> FitProblem:
    """The user's model: uniform layers, and one intensity."""
    sample = SLD("sapphire", rho=5.67)(0, 3)
    for material, thickness, roughness in (
        (SLD("Bi2Se3", rho=2.57), (80, 125), (0, 10)),
        (SLD("EuS", rho=1.9, irho=0.31), (40, 80), (2, 14)),
        (SLD("cap", rho=3.9), (70, 130), (4, 16)),
    ):
        layer = material(np.mean(thickness), np.mean(roughness))
        layer.thickness.range(*thickness)
        layer.interface.range(*roughness)
        material.rho.pmp(20)
        sample = sample | layer
    sample = sample | air
    magnetize(sample["EuS"], rhoM=(0, 4))
    add_proximity_layer(sample, "Bi2Se3", "EuS", thickness=(0, MAX_THICKNESS), rhoM=(0, MAX_RHO_M))
    probe = build_probe(curves)
    probe.mm.intensity = probe.pp.intensity.range(0.9, 1.1)
    return FitProblem(Experiment(sample=sample, probe=probe))


def simulate_problem(
    seed: int, is_present: bool, imperfections: Collection[str], min_fraction: float = 0.0
) -> tuple[FitProblem, float, float]:
    """The problem, and the layer's true thickness in Å and magnetic SLD in 1e-6/Å², which are zero without a layer.

    Both are uniform over the model's ranges, from `min_fraction` of them.
    """
    rng = np.random.default_rng(seed)
    thickness = rng.uniform(max(2 * is_present, min_fraction * MAX_THICKNESS), MAX_THICKNESS)
    rho_m = rng.uniform(min_fraction * MAX_RHO_M, MAX_RHO_M) * is_present
    sample = build_true_sample(imperfections, thickness, rho_m, rng)
    return build_problem(simulate_curves(sample, imperfections, rng)), thickness * is_present, rho_m
