"""The VAE on Bi₂Se₃/EuS, on the prior of the proximity paper: classification of the layer, and the range check.

The prior, the noise and the paper's metric follow the paper's repository, github.com/ninarina12/ML_PNR. Its
`get_fpr_tpr` indexes a true-by-predicted histogram as if it were transposed, so the paper's two "recalls"
are the precision and the negative predictive value (NPV). This benchmark prints those, and the true recalls.

This package's kernel simulates the curves for training, and others to select the thresholds. refl1d simulates
the curves that score them. `--steps 300 --count 3000` ends in about a minute.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from common import print_table
from refl1d.names import Experiment, FitProblem, Material, NeutronProbe, PolarizedNeutronProbe, air
from scipy import sparse

from refl1d_ml import add_proximity_layer, magnetize
from refl1d_ml.arrays import FloatArray
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.learning.data import Batch
from refl1d_ml.learning.runtime import Network, Session
from refl1d_ml.proximity.units import magnetization_of_moment
from refl1d_ml.seeding.common.budget import TrainingBudget
from refl1d_ml.seeding.common.simulation import ProblemSimulator
from refl1d_ml.seeding.vae.ensemble import OUTLIER_QUANTILE, Ensemble, compute_reconstruction_error
from refl1d_ml.seeding.vae.seeder import project_onto_prior
from refl1d_ml.seeding.vae.training import train_vae

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from detection_scores import Predictions, Scores, compute_scores

Q = np.linspace(0.01, 0.13, 256)  # 1/Å
WAVELENGTH = 4.75  # Å
RESOLUTION_RANGE = (1e-4, 1e-3)  # 1σ, 1/Å
NOISE_LEVEL = 0.5  # σ/R = NOISE_LEVEL √(background/R)
MIN_THICKNESS = 2.0  # Å: a thinner proximity layer is merged into its host
MAX_MAGNETIZATION_RATIO = 0.5  # of the proximity layer to the magnet, in emu/cm³
PUBLISHED_THRESHOLDS = {"thickness": 5.1, "magnetization": 16.0}  # Å and emu/cm³
OUT_OF_RANGE_VALUES = {"EuS thickness": 100, "cap thickness": 170, "Bi2Se3 thickness": 180, "EuS moment": 11}

EVALUATION_SEED = 3_000_000  # not used in development
# The predicted negatives are a few percent of the curves, so thresholds that are selected on few curves overfit.
SELECTION_CURVES_PER_SCORED_CURVE = 5
BATCH_SIZE = 2000
CURVES_PER_RESOLUTION = 250
# Without this limit, the threshold search can select a class of one sample, whose score is 100% by chance.
MIN_CLASS_FRACTION = 0.01


def build_problem(resolution: float) -> FitProblem:
    """Without a background. Its data only set the noise floor of the features."""
    sapphire, host = Material("Al2O3", density=3.95, name="sapphire"), Material("Bi2Se3", density=6.82)
    magnet, cap = Material("EuS", density=5.75), Material("Al2O3", density=2.75, name="cap")
    for material, fraction in ((sapphire, 0.05), (host, 0.2), (magnet, 0.2), (cap, 0.5)):
        material.density.range(material.density.value * (1 - fraction), material.density.value * (1 + fraction))
    sample = sapphire(0, 3) | host(100, 5) | magnet(60, 8) | cap(100, 10) | air
    ranges = {"Bi2Se3": ((80, 120), (0, 10)), "EuS": ((40, 80), (2, 14)), "cap": ((70, 130), (4, 16))}
    for name, (thickness, roughness) in ranges.items():
        sample[name].thickness.range(*thickness)
        sample[name].interface.range(*roughness)
    magnetize(sample["EuS"], moment=(0, 8))
    add_proximity_layer(sample, "Bi2Se3", "EuS", thickness=(0, 30), moment=(0, 2))
    angles = np.degrees(np.arcsin(Q * WAVELENGTH / (4 * np.pi)))
    mm, pp = (NeutronProbe(T=angles, L=WAVELENGTH, dQo=np.full(len(Q), resolution)) for _ in range(2))
    experiment = Experiment(sample=sample, probe=PolarizedNeutronProbe([mm, None, None, pp], H=1.0))
    for probe, (_, r) in zip((mm, pp), filter(None, experiment.reflectivity()), strict=True):
        probe.R, probe.dR = r + 1e-6, NOISE_LEVEL * np.sqrt(1e-6 * (r + 1e-6))
    return FitProblem(experiment)


def sample_prior(space: ParameterSpace, count: int, rng: np.random.Generator) -> FloatArray:
    """Values (count, parameter). The layer's moment is uniform up to its own bound or the magnet's limit."""
    values = rng.uniform(space.low, space.high, (count, space.parameter_count))
    columns = dict(zip(space.labels, values.T, strict=True))
    limit = MAX_MAGNETIZATION_RATIO * magnetization_of_moment(columns["EuS moment"], "EuS", columns["EuS density"])
    max_moment = space.high[space.labels.index("proximity moment")]
    upper_bound = magnetization_of_moment(max_moment, "Bi2Se3", columns["Bi2Se3 density"])
    columns["proximity moment"] *= np.minimum(limit / upper_bound, 1)
    is_absent = columns["proximity thickness"] < MIN_THICKNESS
    columns["Bi2Se3 thickness"] += is_absent * columns["proximity thickness"]
    columns["proximity thickness"] *= ~is_absent
    columns["proximity moment"] *= ~is_absent
    return values


def build_smoothing_matrix() -> sparse.csr_array:
    """The paper smooths its noise by linear interpolation to a uniform grid of 1/Q, and back."""
    grid = np.linspace(1 / Q[-1], 1 / Q[0], len(Q))
    columns = [np.interp(1 / Q, grid, np.interp(grid, 1 / Q[::-1], unit[::-1])) for unit in np.eye(len(Q))]
    return sparse.block_diag([sparse.csr_array(np.transpose(columns))] * 2, format="csr", dtype=np.float32)


SMOOTHING_MATRIX = build_smoothing_matrix()


def add_paper_noise(r: FloatArray, rng: np.random.Generator) -> FloatArray:
    """A background and smoothed noise, for R (curve, datum). Noise that would make R negative is dropped."""
    background = (10 * rng.random((len(r), 1)) * 10 ** rng.uniform(-8, -4, (len(r), 1))).astype(np.float32)
    r = r + background
    noise = NOISE_LEVEL * np.sqrt(background * r) * rng.standard_normal(r.shape, np.float32)
    noise = (SMOOTHING_MATRIX @ (noise * (noise > -r)).T).T
    return r + noise * (noise > -r)


class PaperSimulator(ProblemSimulator):
    """A script has one resolution and one background. This samples both, as the paper does."""

    def __init__(self, evaluator: Evaluator, rng: np.random.Generator) -> None:
        resolutions = np.linspace(*RESOLUTION_RANGE, 19)[1::2]
        self._evaluators = [build_evaluator(build_problem(resolution), threads=1) for resolution in resolutions]
        super().__init__(evaluator, rng)

    def generate_batch(self, count: int, rng: np.random.Generator) -> Batch:
        space = self.evaluator.space
        points = space.normalize(sample_prior(space, count, rng))
        pairs = zip(self._evaluators, np.array_split(points, len(self._evaluators)), strict=True)
        r = np.vstack([evaluator.compute_reflectivity(chunk) for evaluator, chunk in pairs])
        r = np.hstack([r[:, dataset.data_slice] for dataset in self.evaluator.datasets], dtype=np.float32)
        order = rng.permutation(count)
        return Batch(r[order], points[order, space.parameter_slice].astype(np.float32))

    def add_measurement_errors(self, binned_r: FloatArray, rng: np.random.Generator) -> FloatArray:
        return add_paper_noise(binned_r, rng)

    def augment_batch(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return Batch(self.encoder.encode(add_paper_noise(batch.inputs, rng)), batch.targets)


def simulate_with_refl1d(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Noisy R−− and R++ (curve, datum)."""
    curves = []
    for index, row in enumerate(values):
        if index % CURVES_PER_RESOLUTION == 0:
            problem = build_problem(rng.uniform(*RESOLUTION_RANGE))
        problem.setp(row)
        curves.append(np.concatenate([r for _, r in filter(None, problem.active_model.reflectivity())]))
    return add_paper_noise(np.array(curves, np.float32), rng)


def get_paper_objective(scores: Scores) -> float:
    """The paper's objective is equivalent to maximizing the lower of its two scores."""
    is_valid = MIN_CLASS_FRACTION <= scores.predicted_negative <= 1 - MIN_CLASS_FRACTION
    return min(scores.precision, scores.npv) if is_valid else 0.0


def get_recall_objective(scores: Scores) -> float:
    return min(scores.positive_recall, scores.negative_recall)


def print_classification(name: str, selection: Predictions, scored: Predictions) -> None:
    def build_row(method: str, pairs: Iterable[tuple[float, float]], objective: Callable[[Scores], float]) -> list[str]:
        pair = max(pairs, key=lambda pair: objective(compute_scores(selection, pair)))
        scores = compute_scores(scored, pair)
        return [method, *(f"{threshold:.1f}" for threshold in pair), *(f"{score:.1%}" for score in scores)]

    edges = np.linspace(0, np.max(selection), 150)
    # In the paper's search, the threshold of the true values is the higher one.
    all_pairs = [(high, low) for index, low in enumerate(edges[1:], 1) for high in edges[index:]]
    published_pairs = [(PUBLISHED_THRESHOLDS[name], value) for value in np.linspace(0, edges[-1], 1000)]
    header = [name, "True threshold", "Predicted threshold", "Precision", "NPV", "Recall above", "Recall below"]
    rows = [
        build_row("The paper's metric and search", all_pairs, get_paper_objective),
        build_row("The paper's metric at its threshold", published_pairs, get_paper_objective),
        build_row("Recall at the paper's threshold", published_pairs, get_recall_objective),
    ]
    print_table([*header, "Predicted below"], rows)


def get_layer_quantities(space: ParameterSpace, values: FloatArray) -> dict[str, FloatArray]:
    columns = dict(zip(space.labels, values.T, strict=True))
    magnetization = magnetization_of_moment(columns["proximity moment"], "Bi2Se3", columns["Bi2Se3 density"])
    return {"thickness": columns["proximity thickness"], "magnetization": magnetization}


def evaluate_ensemble(evaluator: Evaluator, ensemble: Ensemble, count: int) -> None:
    rng, space = np.random.default_rng(EVALUATION_SEED), evaluator.space

    def predict(r: FloatArray) -> tuple[FloatArray, float]:
        """The predicted values, and the fraction of outliers."""
        values, errors = [], []
        for features in np.array_split(ensemble.encoder.encode(r), -(-len(r) // BATCH_SIZE)):
            output = ensemble.run_inference(features)
            errors.append(compute_reconstruction_error(features, output.reconstruction, ensemble.statistics.bin_rms))
            values.append(project_onto_prior(evaluator, output.raw_values.mean(axis=1), ensemble.value_rms))
        return np.vstack(values), np.mean(ensemble.statistics.get_error_rank(np.hstack(errors)) > OUTLIER_QUANTILE)

    simulator, pairs = PaperSimulator(evaluator, rng), []
    for _ in range(-(-SELECTION_CURVES_PER_SCORED_CURVE * count // BATCH_SIZE)):
        r, fractions = simulator.generate_batch(BATCH_SIZE, rng)
        pairs.append((space.low + fractions * space.span, predict(add_paper_noise(r, rng))[0]))
    selection = [get_layer_quantities(space, np.vstack(values)) for values in zip(*pairs, strict=True)]

    actual = sample_prior(space, count, rng)
    predicted, outlier_fraction = predict(simulate_with_refl1d(actual, rng))
    median_errors = np.median(np.abs(predicted - actual), axis=0)
    print_table(["Parameter", "Median error"], zip(space.labels, map("{:.3g}".format, median_errors), strict=True))
    scored = [get_layer_quantities(space, values) for values in (actual, predicted)]
    for name in PUBLISHED_THRESHOLDS:
        print_classification(name, *(Predictions(first[name], second[name]) for first, second in (selection, scored)))

    rows = [["Within the ranges", f"{outlier_fraction:.1%}"]]
    for label, value in OUT_OF_RANGE_VALUES.items():
        values = sample_prior(space, count // 30, rng)
        values[:, space.labels.index(label)] = value
        rows.append([f"{label} {value}", f"{predict(simulate_with_refl1d(values, rng))[1]:.1%}"])
    print_table(["Curves", "Reported as outliers"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--members", type=int, default=2, help="as for `--minutes 2`")
    parser.add_argument("--count", type=int, default=20_000, help="the number of scored curves")
    arguments = parser.parse_args()

    evaluator = build_evaluator(build_problem(np.mean(RESOLUTION_RANGE)), threads=1)
    budget = TrainingBudget(seconds=np.inf, steps=arguments.steps, member_count=arguments.members)
    card, weights = train_vae(evaluator, budget, PaperSimulator)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time():.0f} s of CPU time, {peak_gigabytes:.2f} GB, loss {card.scores['loss']:.4f}\n")
    evaluate_ensemble(evaluator, Ensemble(Network(card, Session(weights))), arguments.count)


if __name__ == "__main__":
    main()
