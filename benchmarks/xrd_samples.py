"""Coverage and refusals of the β fraction for samples outside the training range, simulated grain by grain.

grains        20 to 20,000 grains of α or of β beside 30,000 of the other phase, or as many of both
impurities    a third phase with 2 to 20% of the ring intensity

Texture, strain, beam, background and detector are random, as in training. Coverage is of the accepted patterns.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from xrd_accuracy import integrate_to_profile

from refl1d_ml.xrd import Alloy
from refl1d_ml.xrd.cake import Grid
from refl1d_ml.xrd.crystallography import Crystal, list_rings, make_bcc, make_hcp
from refl1d_ml.xrd.estimator import find_estimators
from refl1d_ml.xrd.integration import Frame
from refl1d_ml.xrd.simulation.detector import sample_detector, simulate_frame
from refl1d_ml.xrd.simulation.parameters import Phase, SimulationParameters
from refl1d_ml.xrd.simulation.sampling import sample_log_uniform, sample_parameters

ALLOY = Alloy()
GRID = Grid.for_alloy(ALLOY)
FRAME_SIZE = 768
FINE_GRAIN_COUNT = 30_000
GRAIN_COUNTS = (20, 40, 100, 400, 2000, 20_000)
FCC_POSITIONS = np.array([(0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0)])


def make_crystal(a: float, c: float | None, **positions_by_element: object) -> Crystal:
    sites = tuple(
        (((symbol, 1.0),), tuple(map(tuple, np.array(rows)))) for symbol, rows in positions_by_element.items()
    )
    return Crystal(a, c or a, c is not None, sites)


def make_corundum() -> Crystal:
    centering, z, x = np.array([(0, 0, 0), (2, 1, 1), (1, 2, 2)])[:, None] / 3, 0.3522, 0.3062
    aluminum, oxygen = np.array([(0, 0, z), (0, 0, 0.5 - z)]), np.array([(x, 0, 0.25), (0, x, 0.25), (-x, -x, 0.25)])
    aluminum, oxygen = ((centering + np.vstack([site, -site])).reshape(-1, 3) for site in (aluminum, oxygen))
    return make_crystal(4.759, 12.99, Al=aluminum, O=oxygen)


IMPURITIES = {
    "platinum": make_crystal(3.924, None, Pt=FCC_POSITIONS),
    "nickel": make_crystal(3.524, None, Ni=FCC_POSITIONS),
    "aluminum": make_crystal(4.05, None, Al=FCC_POSITIONS),
    "TiC": make_crystal(4.328, None, Ti=FCC_POSITIONS, C=FCC_POSITIONS + 0.5),
    "ferrite": make_bcc(2.867, (("Fe", 1.0),)),
    "zirconium": make_hcp(3.232, 5.147, (("Zr", 1.0),)),
    "corundum": make_corundum(),
}


def set_grain_counts(parameters: SimulationParameters, counts: list[int]) -> SimulationParameters:
    """The finest phase has grains of 10 µm."""
    volumes = np.array([phase.volume_fraction for phase in parameters.phases]) / counts
    sizes = 10 * (volumes / volumes.min()) ** (1 / 3)
    phases = tuple(replace(phase, grain_size=size) for phase, size in zip(parameters.phases, sizes, strict=True))
    return replace(parameters, phases=phases, grain_count=sum(counts))


def compute_ring_intensity(phase: Phase) -> float:
    """Of the rings that are indexed, weighted by their circumference."""
    rings = list_rings(phase.crystal, 5.6)
    intensities = rings.compute_intensities(phase.a, phase.c, phase.debye_waller) * rings.nominal_q
    return float(phase.volume_fraction * intensities[rings.nominal_q > GRID.q_min].sum())


def sample_coarse_grains(phase_name: str, grain_count: int, rng: np.random.Generator) -> SimulationParameters:
    counts = [grain_count if phase_name in (name, "both") else FINE_GRAIN_COUNT for name in "αβ"]
    return set_grain_counts(sample_parameters(ALLOY, rng, rng.uniform(0.05, 0.95)), counts)


def sample_impurity(crystal: Crystal, rng: np.random.Generator) -> SimulationParameters:
    """The impurity has the texture of another sample, 300 to 10,000 grains, and up to 1% of thermal expansion."""
    parameters = sample_parameters(ALLOY, rng, rng.uniform(0.02, 0.2 if rng.random() < 0.5 else 0.95))
    expansion, share = rng.uniform(1, 1.01), rng.uniform(0.02, 0.2)
    impurity = replace(
        parameters.phases[0],
        crystal=crystal,
        volume_fraction=1.0,
        a=crystal.a * expansion,
        c=crystal.c * expansion,
        debye_waller=rng.uniform(0.3, 2),
        texture=sample_parameters(ALLOY, rng).phases[1].texture,
        microstrain=sample_log_uniform(rng, 2e-4, 2e-3),
    )
    intensity = share / (1 - share) * sum(map(compute_ring_intensity, parameters.phases))
    phases = *parameters.phases, replace(impurity, volume_fraction=intensity / compute_ring_intensity(impurity))
    counts = [FINE_GRAIN_COUNT, FINE_GRAIN_COUNT, round(sample_log_uniform(rng, 300, 10_000))]
    return set_grain_counts(replace(parameters, phases=phases), counts)


SAMPLERS = {
    "grains": {
        f"{count} grains of {name}": partial(sample_coarse_grains, name, count)
        for name, counts in (("α", GRAIN_COUNTS), ("β", GRAIN_COUNTS), ("both", (40, 400)))
        for count in counts
    },
    "impurities": {name: partial(sample_impurity, crystal) for name, crystal in IMPURITIES.items()},
}


def iter_frames(mode: str, frame_count: int, seed: int) -> Iterator[tuple[str, float, Frame]]:
    """The case's name, the β fraction and the frame. Each geometry serves one frame of every case, for speed."""
    for rng in np.random.default_rng(seed).spawn(frame_count):
        wavelength = sample_parameters(ALLOY, rng).beam.wavelength
        detector = sample_detector(GRID, wavelength, FRAME_SIZE, rng)
        for name, sample in SAMPLERS[mode].items():
            parameters = sample(rng)
            parameters = replace(parameters, beam=replace(parameters.beam, wavelength=wavelength))
            frame = Frame(simulate_frame(parameters, detector, rng), detector.format_poni(wavelength).encode())
            yield name, parameters.phases[1].volume_fraction, frame


def format_scores(rows: list[tuple[float, float, bool]]) -> str:
    """Each row is the error, σ, and whether the message names other rings. The first two are NaN for a refusal."""
    table = np.array(rows)
    errors, stds, is_named = table[np.isfinite(table[:, 0])].T
    if not len(errors):
        return f"{len(rows)} refused"
    return (
        f"{len(rows) - len(errors)} refused; {np.sum(np.abs(errors) <= 1.96 * stds)} of {len(errors)} covered, largest "
        f"{np.abs(errors / stds).max():.1f}σ; bias {errors.mean():+.3f}, mean absolute error "
        f"{np.abs(errors).mean():.3f}, median σ {np.median(stds):.3f}; {is_named.sum():.0f} name other rings"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=SAMPLERS)
    parser.add_argument("--frames", type=int, default=100, help="of each case (default: 100)")
    parser.add_argument("--seed", type=int, default=2027)
    arguments, estimator, results = parser.parse_args(), find_estimators("xrd-ti-6al-4v")[0], defaultdict(list)
    for case, truth, frame in iter_frames(arguments.mode, arguments.frames, arguments.seed):
        for label, pattern in ((case, frame), (f"    {case}, 1-D", integrate_to_profile(frame, GRID, slice(None)))):
            prediction = estimator.predict(pattern)
            fraction, std = np.array([prediction.beta_fraction, prediction.uncertainty], float)
            results[label].append((fraction - truth, std, "neither α nor β" in prediction.message))
    for label, rows in results.items():
        print(f"{label}: {format_scores(rows)}")
