"""Bi₂Se₃/EuS at the ranges, noise and resolutions of the proximity paper, simulated by refl1d."""

import numpy as np
from refl1d.names import Experiment, FitProblem, Material, air

from refl1d_ml import add_proximity_layer, magnetize
from refl1d_ml.proximity.simulation import measure, polarized_probe
from refl1d_ml.proximity.units import magnetization_of_sld


def build_problem(resolution: float, background: float) -> FitProblem:
    sapphire, bi2se3 = Material("Al2O3", density=3.95, name="sapphire"), Material("Bi2Se3", density=6.82)
    eus, cap = Material("EuS", density=5.75), Material("Al2O3", density=2.75, name="cap")
    for material, fraction in ((sapphire, 0.05), (bi2se3, 0.2), (eus, 0.2), (cap, 0.5)):
        material.density.range(material.density.value * (1 - fraction), material.density.value * (1 + fraction))
    sample = sapphire(0, 3) | bi2se3(100, 5) | eus(60, 8) | cap(100, 10) | air
    for name, thickness, roughness in (
        ("Bi2Se3", (80, 120), (0, 10)),
        ("EuS", (40, 80), (2, 14)),
        ("cap", (70, 130), (4, 16)),
    ):
        sample[name].thickness.range(*thickness)
        sample[name].interface.range(*roughness)
    magnet_moment = magnetize(sample["EuS"], moment=(0, 8))
    layer = add_proximity_layer(sample, "Bi2Se3", "EuS", thickness=(0, 30), moment=(0, 2))
    experiment = Experiment(sample=sample, probe=polarized_probe(background, resolution))
    return FitProblem(experiment, constraints=[layer.strength <= magnet_moment / 2])


def simulate_problem(seed: int, is_present: bool, has_dead_layer: bool = False) -> tuple[FitProblem, float, float]:
    """The problem, and the layer's true thickness in Å and magnetization in emu/cm³, which are zero without a layer."""
    rng = np.random.default_rng(seed)
    background = 10 * rng.random() * 10 ** rng.uniform(-8, -4)
    problem = build_problem(rng.uniform(1e-4, 1e-3), background)
    sample = problem.active_model.sample
    layer, magnetism = sample["proximity"], sample["EuS"].magnetism
    magnet_moment = problem.parameters[problem.labels().index("EuS moment")]
    while True:
        problem.setp(rng.uniform(*problem.bounds()))
        if layer.strength.value <= magnet_moment.value / 2 and not (is_present and layer.thickness.value < 2):
            break
    if not is_present:
        layer.thickness.value = layer.strength.value = 0.0
    for side in [["below"], ["above"], ["below", "above"]][rng.integers(3)] if has_dead_layer else ():
        getattr(magnetism, f"dead_{side}").value = rng.uniform(2, 12)
    thickness, magnetization = layer.thickness.value, magnetization_of_sld(layer.magnetism.rhoM.value)
    measure(problem, rng.integers(2**32))
    magnetism.dead_below.value = magnetism.dead_above.value = 0.0
    problem.model_update()
    return problem, thickness, magnetization
