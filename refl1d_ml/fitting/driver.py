"""A whole fit, from the user's problem to its result."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refl1d_ml.arrays import FloatArray
from refl1d_ml.compat import clear_polymer_solutions
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.assessment import assess_fit
from refl1d_ml.fitting.estimate import get_chisq_per_nllf
from refl1d_ml.fitting.result import FitResult, Status
from refl1d_ml.fitting.settings import FitSettings
from refl1d_ml.forward.evaluator import Evaluator
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.low_fidelity import build_low_fidelity_model
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.forward.partitioned_evaluator import (
    MAX_JOINT_CURVE_COUNT,
    PartitionedEvaluator,
    build_partitioned_evaluator,
)
from refl1d_ml.forward.validation import check_degrees_of_freedom, check_problem
from refl1d_ml.learning.dependencies import check_training_dependencies
from refl1d_ml.numerics.compilation_message import report_compilation
from refl1d_ml.numerics.parallel import limit_blas_threads
from refl1d_ml.optimize.defect_correction import Minimum, evaluate_reference, select_best
from refl1d_ml.optimize.distinct_minima import find_distinct_minima
from refl1d_ml.optimize.multifidelity import MultifidelitySearch
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.optimize.partitioned_search import PartitionedSearch
from refl1d_ml.optimize.refinement import refine_search
from refl1d_ml.optimize.residual_statistics import ResidualStatistics
from refl1d_ml.progress import show_progress, throttle_messages
from refl1d_ml.seeding.discovery import find_seeders
from refl1d_ml.seeding.protocol import Seeder

TRAINING_SECONDS = {"regressor": 60.0, "vae": 120.0}


@dataclass(frozen=True)
class FitCallbacks:
    should_stop: Callable[[], bool] = lambda: False
    # Receives the number of local fits so far, the best parameter values, and refl1d's nllf at those.
    on_progress: Callable[[int, FloatArray, float], None] | None = None
    on_message: Callable[[str], None] = show_progress


@limit_blas_threads()
def fit(
    problem: Any,
    net: str | None = None,
    samples: int = 0,
    *,
    seed: int | None = None,
    starts: ArrayLike | None = None,
    threads: int | None = None,
    train: bool = True,
    error_scale: float | None = None,
    evidence: bool = False,
    max_local_fits: float = np.inf,
    callbacks: FitCallbacks | None = None,
) -> FitResult:
    """Find the best fit of a `FitProblem`, and leave its parameters there. The cost never ends above its start.

    net: "auto" takes starting points from every compatible network; "regressor" and "vae" use that kind, and train it
        if none is compatible; "none" uses none. The default is the choice made with `use`, or "auto".
    samples: the number of posterior samples to draw.
    seed: repeats a fit. By default it is drawn from `numpy.random`, which bumps' `--seed` sets.
    starts: further starting values (start, parameter), such as the fit of a neighboring curve.
    threads: by default, one for each core.
    train: False forbids training.
    error_scale: the factor on the data's error bars in all uncertainties. By default it follows from the residuals.
    evidence: also compute `log_evidence`. Without `error_scale`, it is integrated over that factor too.
    max_local_fits: ends the search as unsettled after the batch of local fits that reaches this count.

    Raises InputError for a problem or an argument that cannot be used. Ctrl-C returns the best point so far.
    """
    seed = int(np.random.randint(2**31)) if seed is None else seed
    net = net or getattr(problem, "ml_net", "auto")
    settings = FitSettings(net, samples, seed, threads, train, error_scale, evidence)
    callbacks = callbacks or FitCallbacks()
    with report_compilation(callbacks.on_message):
        partitioned = None if net in TRAINING_SECONDS else build_partitioned_evaluator(problem, threads)
        evaluator = partitioned or build_evaluator(problem, threads)
        if partitioned and (samples or evidence):
            check_problem(problem)  # These form the Jacobian of the whole problem.
        check_degrees_of_freedom(problem)
        settings.check_against(evaluator)
        with preserve_parameter_values(problem):
            result = _FitDriver(evaluator, settings, callbacks).run(starts, max_local_fits)
    clear_polymer_solutions()  # for the export
    problem.setp(result.x)
    return result


def seed(problem: Any, net: str | None = None) -> FitResult:
    """Move the parameters to the best minimum that a search finds without training, as a start for another fitter."""
    return fit(problem, net, train=False)


class _FitDriver:
    def __init__(self, evaluator: Evaluator, settings: FitSettings, callbacks: FitCallbacks) -> None:
        self.settings, self.callbacks = settings, callbacks
        self.interrupt = threading.Event()
        self.search = MultistartSearch(
            evaluator, np.random.default_rng(settings.seed), self.should_stop, self.report_progress
        )
        self.seeders: list[Seeder] = []
        self.subproblem_seeders: list[Seeder] = []  # of the first subproblem of a problem with many curves
        self.notes: list[str] = []
        self.fit_limit = np.inf
        self.send_progress = throttle_messages(callbacks.on_message)
        space = evaluator.space
        self.start = np.clip(evaluator.problem.getp(), *space.limits)
        self.best_point = space.normalize(self.start)
        self.best_nllf, self.reported_cost = evaluator.compute_reference_nllf(self.best_point), np.inf

    def should_stop(self) -> bool:
        return self.interrupt.is_set() or self.callbacks.should_stop() or self.search.fit_count >= self.fit_limit

    def report_progress(self) -> None:
        search, evaluator = self.search, self.search.evaluator
        if self.callbacks.on_progress is None:
            chisq = search.costs[0] * get_chisq_per_nllf(evaluator.problem)
            self.send_progress(f"Searching: chisq {chisq:.5g} after {search.fit_count} local fits.")
            return
        if search.costs[0] < self.reported_cost - 1e-3 * abs(search.costs[0]):
            minimum, self.reported_cost = search.evaluate_reference(search.points[0]), search.costs[0]
            if minimum.nllf < self.best_nllf:
                self.best_point, self.best_nllf = minimum.point, minimum.nllf
        self.callbacks.on_progress(search.fit_count, evaluator.space.denormalize(self.best_point), self.best_nllf)

    def run(self, starts: ArrayLike | None, max_local_fits: float) -> FitResult:
        evaluator = self.search.evaluator
        values = np.atleast_2d(np.asarray([] if starts is None else starts, float))
        if values.size and (values.shape[1:] != self.start.shape or not np.isfinite(values).all()):
            raise InputError(
                f"starts must have shape (start_count, {len(self.start)}) and finite values; got shape {values.shape} "
                f"with {np.sum(~np.isfinite(values))} non-finite values."
            )
        points = evaluator.space.normalize(np.vstack([self.start, *(values if values.size else [])]))
        status, minima = Status.STOPPED, []
        with _set_on_interrupt(self.interrupt):
            try:
                self.find_networks()
                if isinstance(evaluator, PartitionedEvaluator):
                    has_settled = self.search_subproblems(evaluator, points, max_local_fits)
                else:
                    has_settled = self.search_whole(points, max_local_fits)
                minima = self.refine_minima()
                if has_settled and self.is_below_search(minima[0]):  # The search has confirmed another minimum.
                    self.fit_limit = self.search.fit_count + max_local_fits
                    has_settled = self.search.run(minima[0].point[None], self.seeders)
                    self.fit_limit = np.inf
                    minima = self.refine_minima()
                if not self.should_stop():
                    _check_feasible(evaluator, minima[0])
                    status = Status.SETTLED if has_settled else Status.UNSETTLED
                return self.assess(minima, status)
            except KeyboardInterrupt:
                self.interrupt.set()
                return self.assess(minima or self.refine_minima(), status)

    def search_whole(self, points: FloatArray, max_local_fits: float) -> bool:
        self.fit_limit = max(max_local_fits, 1)
        has_settled = False
        if model := build_low_fidelity_model(self.search.evaluator):
            has_settled = MultifidelitySearch(self.search, model, self.report_progress).run(points, self.seeders)
            self.notes += [model.description] if has_settled else []
        if not (has_settled or (len(self.search.costs) and self.should_stop())):
            has_settled = self.search.run(np.vstack([points, self.search.points[:1]]), self.seeders)
        self.fit_limit = np.inf
        self.search, has_settled = refine_search(self.search, has_settled, self.seeders)
        return has_settled

    def search_subproblems(self, evaluator: PartitionedEvaluator, points: FloatArray, max_local_fits: float) -> bool:
        rng, net = self.search.rng, self.settings.net
        self.subproblem_seeders = find_seeders(evaluator.subproblems[0].evaluator, net)
        self.search = search = PartitionedSearch(evaluator, rng, self.should_stop, self.report_progress)
        has_settled = search.search_subproblems(points, lambda subproblem: find_seeders(subproblem, net))
        if has_settled or self.should_stop() or evaluator.problem.num_models > MAX_JOINT_CURVE_COUNT:
            return has_settled
        whole = build_evaluator(evaluator.problem, self.settings.threads)
        self.search = MultistartSearch(whole, rng, self.should_stop, self.report_progress)
        self.search.fit_count, self.seeders = search.fit_count, find_seeders(whole, net)
        self.best_nllf, self.best_point = min(
            (self.best_nllf, self.best_point), (search.minima[0].nllf, search.minima[0].point), key=lambda item: item[0]
        )
        return self.search_whole(np.vstack([search.points[:1], points]), search.fit_count + max_local_fits)

    def is_below_search(self, minimum: Minimum) -> bool:
        """Whether converging a poorer point of the archive has led to a lower minimum than the search's best."""
        search = self.search
        if isinstance(search, PartitionedSearch) or self.should_stop():
            return False
        (cost,) = search.evaluator.compute_cost(minimum.point[None])
        tolerance = ResidualStatistics.from_point(search.evaluator, minimum.point).get_cost_tolerance(cost)
        return bool(cost < search.costs[0] - tolerance)

    def assess(self, minima: list[Minimum], status: Status) -> FitResult:
        seeder = self.seeders[0] if self.seeders else None
        result = assess_fit(self.search, minima, status, self.settings, seeder, self.notes, self.send_progress)
        return (
            replace(result, network=self.subproblem_seeders[0].name)
            if self.subproblem_seeders and not seeder
            else result
        )

    def find_networks(self) -> None:
        evaluator, net = self.search.evaluator, self.settings.net
        if evaluator.fallback_reason:
            self.callbacks.on_message(f"Using refl1d's evaluator: {evaluator.fallback_reason}.")
        self.seeders = find_seeders(evaluator, net)
        if self.seeders or net not in TRAINING_SECONDS or not self.settings.train:
            return
        from refl1d_ml.seeding.train import train_network

        check_training_dependencies()
        self.callbacks.on_message(
            f"No {net} is compatible with this model: training one for {TRAINING_SECONDS[net]:.0f} s."
        )
        try:
            card = train_network(
                evaluator, net, TRAINING_SECONDS[net], self.should_stop, self.settings.seed, self.callbacks.on_message
            )
        except InputError as error:
            self.notes.append(f"No network was trained. {error}")
            return
        self.seeders = find_seeders(evaluator, net)
        self.notes.append(f"Trained the network {card.name}, and kept it for later fits of this model.")

    def refine_minima(self) -> list[Minimum]:
        """The search's minima. The first is replaced by any better point that the reference has evaluated."""
        evaluator = self.search.evaluator
        if isinstance(self.search, PartitionedSearch):
            minima = list(self.search.minima)
        else:
            minima = find_distinct_minima(self.search) if len(self.search.costs) else []
        nllf, point = min(evaluator.best_reference, (self.best_nllf, self.best_point), key=lambda item: item[0])
        if minima and minima[0].nllf <= nllf + 1e-9 * abs(nllf):
            return minima
        return [select_best(evaluate_reference(evaluator, point), *minima[:1]), *minima[1:]]


@contextmanager
def _set_on_interrupt(event: threading.Event) -> Iterator[None]:
    """The first Ctrl-C sets `event`, so that the local fits under way keep their progress. A second one raises."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return

    def handle_interrupt(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _check_feasible(evaluator: Evaluator, best: Minimum) -> None:
    problem = evaluator.problem
    problem.setp(evaluator.space.denormalize(best.point))
    violated = (
        problem.parameter_nllf()[1] + problem.constraints_nllf()[1] if hasattr(problem, "constraints_nllf") else []
    )
    if violated:
        raise InputError(
            f"No values within the ranges satisfy: {'; '.join(violated)}. Widen the ranges, or relax that."
        )
    if not np.isfinite(best.nllf):
        raise InputError(f"The model's nllf is {best.nllf} at every point that was tried. Check its data and ranges.")
