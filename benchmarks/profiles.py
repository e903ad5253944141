"""`ml` beside bumps' differential evolution (DE) on graded and magnetic models, from random starts.

python benchmarks/profiles.py accuracy [NAME...]   the kernel's errors against refl1d over the ranges
python benchmarks/profiles.py fit [NAME...]        time and χ² of both fitters
python benchmarks/profiles.py settled [NAME...]    how often `settled` is false, on simulated models
python benchmarks/profiles.py cores [NAME...]      how the CPU time of a fit divides between processes, and its memory
python benchmarks/profiles.py command [NAME...]    time of the whole `refl1d --fit=ml` command on the real scripts

A name is a script in ../shared/profiles, or a kind of simulated model, whose true values follow from `--seed`.
DE runs with its defaults to its own end, or to `--de-timeout`. One ratio is for that time, and is marked "over" if the
timeout ended it. The other is for the time at which it came within 1% of `ml`'s χ², and is "over" if it never did.
"""

import argparse
import contextlib
import io
import os
import shutil
import subprocess
import sysconfig
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from bumps.curve import Curve
from bumps.fitproblem import FitProblem, load_problem
from bumps.fitters import DEFit, FitDriver
from bumps.mapper import MPMapper
from common import print_table
from refl1d import names as r
from refl1d.sample.cheby import ChebyVF

import refl1d_ml
from refl1d_ml.fitting import driver
from refl1d_ml.forward.factory import MAX_REFINEMENT, build_evaluator, build_reference_evaluator
from refl1d_ml.forward.local_fits import SolverStage
from refl1d_ml.forward.parameter_space import ParameterSpace
from refl1d_ml.optimize.levenberg_marquardt import make_refinement_stages, minimize_batch

SHARED = Path(__file__).resolve().parents[2] / "shared"
SCRIPTS = ["freeform", "n101G", "pmf", "functional", "membrane", "NiTi", "mixed_magnetic"]
SIMULATED_KINDS = ["free_layer", "free_interface", "brush", "mushroom", "free_magnetism", "twist", "volume_profile"]
SIMULATED_KINDS += ["chebyshev", "end_tethered", "python_profile", "overridden", "python_function"]
# Only refl1d can evaluate these, like `overridden`, or only bumps (`peaks`). The `wide` ones have many minima.
REFERENCE_KINDS = ["other_resolution", "sloped_background", "penalty", "coherent", "negative_q", "peaks"]
REFERENCE_KINDS += ["wide_resolution", "wide_background"]
SIMULATED_KINDS += REFERENCE_KINDS
# Of DE's time to `ml`'s. The others are refl1d's own layer types.
GOALS = {"volume_profile": 50, "python_profile": 50, "functional": 50, "membrane": 50, "python_function": 50}
GOALS |= dict.fromkeys(["overridden", *REFERENCE_KINDS], 5)
DEFAULT_GOAL = 100
Q = np.geomspace(0.008, 0.2, 120)
CHISQ_TOLERANCE = 1.01


class OverriddenExperiment(r.Experiment):
    """Only refl1d can evaluate a subclass that overrides a method."""

    def residuals(self) -> np.ndarray:
        return super().residuals()


class LorentzianExperiment(r.Experiment):
    """Adds Lorentzian tails to the resolution."""

    def reflectivity(self, resolution: bool = True, interpolation: int = 0) -> tuple[np.ndarray, np.ndarray]:
        q, reflectivity = super().reflectivity(resolution, interpolation)
        weights = 1 / (1 + np.arange(-4, 5) ** 2)
        return q, np.convolve(np.pad(reflectivity, 4, "edge"), weights / weights.sum(), "valid")


class BackgroundExperiment(r.Experiment):
    """Has a beam footprint, and a background proportional to 1 / Q with a fitted amplitude."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.amplitude = r.Parameter(1e-6, name="background amplitude").range(0, 3e-6)

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"amplitude": self.amplitude}

    def reflectivity(self, resolution: bool = True, interpolation: int = 0) -> tuple[np.ndarray, np.ndarray]:
        q, reflectivity = super().reflectivity(resolution, interpolation)
        return q, reflectivity * np.minimum(q / 0.03, 1) + self.amplitude.value * 0.2 / q


class PenalizedExperiment(r.Experiment):
    """Its cost is not the sum of its squared residuals."""

    def nllf(self) -> float:
        return super().nllf() + ((self.sample[1].interface.value - self.sample[2].interface.value) / 2) ** 2


EXPERIMENT_TYPES = {
    "overridden": OverriddenExperiment,
    "other_resolution": LorentzianExperiment,
    "sloped_background": BackgroundExperiment,
    "penalty": PenalizedExperiment,
    "wide_resolution": LorentzianExperiment,
    "wide_background": BackgroundExperiment,
}


def draw_adsorbed_layers(
    z: np.ndarray, rho: float, edge: float, width: float, depth: float, center: float, spread: float, decay: float
) -> np.ndarray:
    """A film with a tail, and a second layer above it. The convolution cannot be traced."""
    tail = np.exp(-np.maximum(z - edge, 0) / decay) * (0.3 + 0.7 / (1 + np.exp((z - edge) / width)))
    profile = 6.3 + (rho - 6.3) * tail - depth * np.exp(-(((z - center) / spread) ** 2))
    return np.convolve(np.pad(profile, 1, "edge"), [0.1, 0.8, 0.1], "valid")


def set_ranges(parameters: list[Any], low: float, high: float) -> None:
    for parameter in parameters:
        parameter.range(low, high)


def build_layer(kind: str, solvent: Any) -> Any:
    polymer = r.SLD("polymer", rho=1.4)
    match kind:
        case "free_layer":
            layer = r.FreeLayer(below=polymer, above=solvent, thickness=300, z=[0.2, 0.4, 0.6, 0.8], rho=[3] * 4)
            set_ranges(layer.rho, 0, 6)
        case "free_interface":
            layer = r.FreeInterface(400, below=polymer, above=solvent, dz=[1] * 4, dp=[1] * 4)
            set_ranges([*layer.dz[1:], *layer.dp[1:]], 0.1, 2)
        case "brush" | "overridden":
            shape = {"base_vf": 60, "base": 80, "length": 150, "power": 2, "sigma": 8}
            layer = r.PolymerBrush(450, polymer=polymer, solvent=solvent, **shape)
            for name in shape:
                getattr(layer, name).pmp(60)
        case "mushroom":
            layer = r.PolymerMushroom(200, polymer=polymer, solvent=solvent, delta=0.5, vf=0.4, sigma=5)
            for parameter in layer.thickness, layer.delta, layer.vf:
                parameter.pmp(60)
        case "chebyshev":
            layer = ChebyVF(300, material=polymer, solvent=solvent, vf=[0.5] * 5)
            set_ranges(layer.vf, 0.1, 0.9)
        case "end_tethered":
            shape = {"chi": 0.2, "h_dry": 50, "l_lat": 8, "mn": 15000, "m_lat": 150}
            layer = r.EndTetheredPolymer(450, polymer=polymer, solvent=solvent, **shape)
            for parameter in layer.chi, layer.h_dry, layer.l_lat:
                parameter.pmp(40)
        case "volume_profile" | "python_profile":
            shape = {"fraction": 0.5, "length": 80, "exponent": 2}

            def decay(z: np.ndarray, fraction: float, length: float, exponent: float) -> np.ndarray:
                length = float(length) if kind == "python_profile" else length  # a conversion cannot be traced
                return fraction * np.exp(-((z / length) ** exponent))

            layer = r.VolumeProfile(400, material=polymer, solvent=solvent, profile=decay, **shape)
            for name in shape:
                getattr(layer, name).pmp(50)
        case "python_function":
            ranges = {"rho": (0.5, 4), "edge": (30, 120), "width": (2, 10), "depth": (0.5, 3)}
            ranges |= {"center": (130, 260), "spread": (12, 40), "decay": (20, 80)}
            layer = r.FunctionalProfile(360, profile=draw_adsorbed_layers, **dict.fromkeys(ranges, 1))
            for name, (low, high) in ranges.items():
                getattr(layer, name).range(low, high).value = (low + high) / 2
        case "other_resolution" | "sloped_background" | "penalty" | "coherent" | "negative_q":
            layer = r.SLD("first", rho=1)(100, 5) | r.SLD("second", rho=4)(100, 5)
            for slab, max_thickness in zip(layer, (600, 200), strict=True):
                slab.thickness.range(20, max_thickness)
                slab.interface.range(2, 10)
                slab.material.rho.pm(1)
        case "wide_resolution" | "wide_background":
            layer = r.SLD("first", rho=1)(100, 5) | r.SLD("second", rho=4)(100, 5)
            for slab in layer:
                slab.thickness.range(0, 1200)
                slab.interface.range(2, 10)
                slab.material.rho.range(-1, 8)
        case _:
            if kind == "twist":
                magnetism = r.MagnetismTwist(rhoM=(2, 2), thetaM=(250, 200))
                set_ranges(magnetism.thetaM, 150, 270)
            else:
                magnetism = r.FreeMagnetism(z=[0.1, 0.35, 0.65, 0.9], rhoM=[2] * 4)
            set_ranges(magnetism.rhoM, 0.5, 4)
            layer = r.SLD("magnet", rho=8)(200, 5, magnetism)
            layer.thickness.range(100, 300)
    return layer


def simulate_problem(kind: str, seed: int, noise: float = 3) -> FitProblem:
    problem = build_peak_problem() if kind == "peaks" else build_reflectometry_problem(kind)
    randomize_parameters(problem, np.random.default_rng([seed, SIMULATED_KINDS.index(kind)]))
    problem.simulate_data(noise)
    problem.model_update()
    return problem


def build_peak_problem() -> FitProblem:
    def add_peaks(x: np.ndarray, a1: float, x1: float, w1: float, a2: float, x2: float, w2: float) -> np.ndarray:
        return 1 + a1 * np.exp(-(((x - x1) / w1) ** 2)) + a2 / (1 + ((x - x2) / w2) ** 2)

    curve = Curve(add_peaks, np.linspace(0, 10, 200), np.ones(200), np.ones(200), a1=2, x1=5, w1=1, a2=2, x2=5, w2=1)
    set_ranges([curve.a1, curve.a2], 1, 10)
    set_ranges([curve.x1, curve.x2], 0, 10)
    set_ranges([curve.w1, curve.w2], 0.2, 2)
    return FitProblem(curve)


def build_reflectometry_problem(kind: str) -> FitProblem:
    is_magnetic = kind in ("twist", "free_magnetism")
    ambient = r.air if is_magnetic else r.SLD("D2O", rho=6.3)
    sample = r.SLD("Si", rho=2.07)(0, 3) | r.SLD("oxide", rho=3.5)(20, 4) | build_layer(kind, ambient) | ambient
    sample[1].thickness.range(8, 40)
    sample[1].interface.range(1, 8)
    probes = [r.QProbe(Q, 0.015 * Q, background=3e-7, back_reflectivity=not is_magnetic) for _ in range(4)]
    if kind == "free_magnetism":
        probes[1:3] = None, None
    probe = r.PolarizedQProbe(probes) if is_magnetic else probes[0]
    if kind == "negative_q":  # which the kernel cannot approximate either
        q = np.append(-Q[60::-6], Q)
        probe = r.QProbe(q, 0.015 * np.abs(q), background=3e-7)
    if kind == "coherent":
        return FitProblem(r.MixedExperiment([sample, sample[:2] | ambient], [0.8, 0.2], probe, coherent=True))
    return FitProblem(EXPERIMENT_TYPES.get(kind, r.Experiment)(sample=sample, probe=probe))


def randomize_parameters(problem: FitProblem, rng: np.random.Generator) -> None:
    space = ParameterSpace.from_problem(problem)
    problem.setp(space.denormalize(space.sample_uniform(1, rng)[0]))


def load_named_problem(name: str, seed: int) -> FitProblem:
    np.random.seed(seed)  # for the scripts that simulate their data
    return simulate_problem(name, seed) if name in SIMULATED_KINDS else load_problem(SHARED / "profiles" / f"{name}.py")


def measure_accuracy(name: str, options: argparse.Namespace) -> list[str]:
    """The median and the 90th percentile of the relative error in R, without refinement and with the most."""
    problem = load_named_problem(name, options.seed)
    evaluators = [build_evaluator(problem, refinement=level) for level in (0, MAX_REFINEMENT)]
    points = evaluators[0].prior.sample(options.points, np.random.default_rng(options.seed))
    expected = build_reference_evaluator(evaluators[0]).compute_reflectivity(points)
    errors = [np.abs(item.compute_reflectivity(points) - expected) / (expected + 1e-10) for item in evaluators]
    return [name, *("{:.2%}, {:.2%}".format(*np.nanpercentile(item, [50, 90])) for item in errors)]


def run_differential_evolution(
    problem: FitProblem, target_chisq: float, timeout: float
) -> tuple[float | None, float, float]:
    """The seconds until DE reaches `target_chisq`, or None if it does not, the seconds until it stops, and its χ²."""
    target_seconds = None

    def should_stop() -> bool:
        nonlocal target_seconds
        values, seconds = de_driver.monitor_runner.history.value, time.perf_counter() - start
        if target_seconds is None and len(values) > 0 and problem.chisq(values[0]) <= target_chisq:
            target_seconds = seconds
        return seconds > timeout

    mapper = MPMapper.start_mapper(problem, [], cpus=0)
    mapper([problem.getp()] * 8)  # waits for the workers' imports
    de_driver = FitDriver(DEFit, problem, monitors=[], mapper=mapper, abort_test=should_stop, **dict(DEFit.settings))
    start = time.perf_counter()
    _, nllf = de_driver.fit()
    seconds = time.perf_counter() - start
    with contextlib.redirect_stdout(io.StringIO()):
        MPMapper.stop_mapper()
    return target_seconds, seconds, problem.chisq(nllf)


def time_fit(problem: FitProblem, seed: int, timeout: float, threads: int | None) -> tuple[float, Any]:
    start = time.perf_counter()
    callbacks = driver.FitCallbacks(
        should_stop=lambda: time.perf_counter() - start > timeout, on_message=lambda _: None
    )
    result = refl1d_ml.fit(problem, seed=seed, threads=threads, callbacks=callbacks)
    return time.perf_counter() - start, result


def measure_fits(name: str, options: argparse.Namespace) -> list[str]:
    problem, rng = load_named_problem(name, options.seed), np.random.default_rng(options.seed + 1)
    true_chisq = f"{problem.chisq():.3g}" if name in SIMULATED_KINDS else ""
    evaluator = build_evaluator(problem, threads=1)
    stages = [SolverStage(evaluator.residual_transform, max_steps=1, tolerance=1.0)]
    minimize_batch(evaluator, evaluator.space.get_center()[None], stages, evaluator.space.get_bounds())
    time_fit(problem, options.seed + 1, 0.3, options.threads)  # both load the compiled code
    randomize_parameters(problem, rng)
    start_values = problem.getp()
    seconds, result = time_fit(problem, options.seed, options.timeout, options.threads)
    goal = GOALS.get(name, DEFAULT_GOAL)
    row = [name, true_chisq, f"{result.chisq:.4g}", str(result.status), f"{seconds:.2f} s"]
    if not options.de_timeout:
        return [*row, "", "", "", "", f"{goal}×"]
    problem.setp(start_values)
    target_chisq = CHISQ_TOLERANCE * result.chisq
    target_seconds, de_seconds, de_chisq = run_differential_evolution(problem, target_chisq, options.de_timeout)
    ratios = [
        f"{'over ' * (de_seconds > options.de_timeout)}{de_seconds / seconds:.1f}×",
        f"{'over ' * (target_seconds is None)}{(target_seconds or de_seconds) / seconds:.1f}×",
    ]
    return [*row, f"{de_chisq:.4g}", f"{de_seconds:.1f} s", *ratios, f"{goal}×"]


def count_false_settled(name: str, options: argparse.Namespace) -> list[str]:
    """A fit is wrong if its χ² is over 1% above that of a local fit from the true values."""
    outcomes = []
    for seed in range(options.seed, options.seed + options.models):
        np.random.seed(seed)
        problem = simulate_problem(name, seed, options.noise)
        if options.distortion:
            probe = next(iter(problem.models)).probe
            probe.R = probe.R + options.distortion * probe.dR * np.sin(np.linspace(0, 20, len(probe.R)) + seed)
        evaluator = build_evaluator(problem, options.threads, refinement=MAX_REFINEMENT)
        start, bounds = evaluator.space.normalize(problem.getp()), evaluator.space.get_bounds()
        points, _ = minimize_batch(evaluator, start[None], make_refinement_stages(evaluator.residual_transform), bounds)
        expected = problem.chisq(evaluator.compute_reference_nllf(points[0]))
        randomize_parameters(problem, np.random.default_rng(seed))
        result = time_fit(problem, seed, options.timeout, options.threads)[1]
        outcomes.append((result.status == "settled", result.chisq > CHISQ_TOLERANCE * expected))
    is_settled, is_wrong = np.transpose(outcomes)
    return [name, *(str(item) for item in (len(outcomes), is_settled.sum(), (is_settled & is_wrong).sum()))]


def measure_cores(name: str, options: argparse.Namespace) -> list[str]:
    """CPU seconds, which hold on a busy machine. The speed-up needs free cores, and PSS needs Linux."""
    problem, peak_bytes, is_done = load_named_problem(name, options.seed), 0, threading.Event()
    randomize_parameters(problem, np.random.default_rng(options.seed + 1))
    start_values = problem.getp()

    def run_fit(threads: int | None) -> tuple[float, float, float, np.ndarray]:
        problem.setp(start_values)
        start = np.array(os.times())
        seconds, result = time_fit(problem, options.seed, options.timeout, threads)
        return seconds, *(os.times() - start)[:4].reshape(2, 2).sum(axis=1), result.x

    def record_memory() -> None:
        nonlocal peak_bytes
        while not is_done.wait(0.02):
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children()]
                peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in family))

    with ThreadPoolExecutor() as executor:  # this fit also loads the compiled code
        executor.submit(record_memory)
        try:
            run_fit(options.threads)
        finally:
            is_done.set()
    (serial_seconds, serial_cpu, _, expected), (seconds, *cpu_seconds, actual) = run_fit(1), run_fit(options.threads)
    cells = [f"{item:.2f} s" for item in (serial_cpu, *cpu_seconds)]
    cells += [f"{serial_seconds / seconds:.2f}×", str(np.array_equal(actual, expected))]
    return [name, *cells, f"{peak_bytes / 1e6:.0f} MB"]


def measure_command(name: str, options: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        for source in "profiles", "problems":  # membrane.py reads its data from the latter
            shutil.copytree(SHARED / source, Path(directory, source), copy_function=shutil.copyfile)
        command = [Path(sysconfig.get_path("scripts"), "refl1d"), f"{name}.py", "--fit=ml", "--batch", "--shake"]
        command += [f"--seed={options.seed}", f"--time={options.timeout / 3600}", f"--export={directory}/out"]
        start = time.perf_counter()
        subprocess.run(command, cwd=Path(directory, "profiles"), capture_output=True, check=True)
        return [name, f"{time.perf_counter() - start:.1f} s"]


RATIOS = ["Ratio at its end", "At `ml`'s χ²"]
MODES = {
    "accuracy": (measure_accuracy, ["Model", "Error in the search: median, 90%", "Refined"]),
    "fit": (measure_fits, ["Model", "True χ²", "χ² of `ml`", "Status", "Time", "χ² of DE", "Time", *RATIOS, "Goal"]),
    "cores": (measure_cores, ["Model", "One process", "Caller", "Forks", "Speed-up", "Equal results", "Peak PSS"]),
    "settled": (count_false_settled, ["Kind", "Models", "Settled", "Settled and wrong"]),
    "command": (measure_command, ["Model", "Whole command"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SCRIPTS + SIMULATED_KINDS))
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--points", type=int, default=8, help="random points for `accuracy`")
    parser.add_argument("--models", type=int, default=10, help="of each kind, for `settled`")
    parser.add_argument("--timeout", type=float, default=90, help="seconds for one `ml` fit")
    parser.add_argument("--de-timeout", type=float, default=60, help="seconds for one DE fit; 0 skips it")
    parser.add_argument("--threads", type=int, help="for `ml`; by default all cores")
    parser.add_argument("--noise", type=float, default=3, help="percent, in the data of `settled`")
    parser.add_argument("--distortion", type=float, default=0, help="of those data, in error bars, to make a misfit")
    parser.add_argument("--plain", action="store_true", help="search without the low-fidelity model")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    if options.plain:
        driver.build_low_fidelity_model = lambda evaluator: None
    measure, header = MODES[options.mode]
    names = options.names or {"command": SCRIPTS, "settled": SIMULATED_KINDS}.get(
        options.mode, SIMULATED_KINDS + SCRIPTS
    )
    rows = []
    for name in names:
        rows.append(measure(name, options))
        print(*rows[-1], sep=" | ", flush=True)
    print_table(header, rows)


if __name__ == "__main__":
    main()
