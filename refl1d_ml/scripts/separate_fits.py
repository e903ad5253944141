"""Loads the curves of a series at their separate fits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from refl1d_ml.batch.job import Task
from refl1d_ml.batch.results import Row
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.result import Status
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.forward.subproblem import Subproblem
from refl1d_ml.numerics.parallel import limit_blas_threads
from refl1d_ml.optimize.block_search import SeparateFit
from refl1d_ml.optimize.block_solver import SubproblemState
from refl1d_ml.optimize.defect_correction import evaluate_reference
from refl1d_ml.scripts.series_job import SeriesJob

type SeriesItem = tuple[Task, Row, dict[str, Any]]  # As `Results.iter_details` yields them.


def find_shared_indices(labels: Sequence[str], columns: Sequence[str], argument_name: str) -> list[int]:
    for label in labels:
        if label not in columns:
            raise InputError(
                f"{argument_name} has {label!r}, which is not a free parameter. "
                f"Choose from: {', '.join(map(repr, columns))}"
            )
    return [columns.index(label) for label in labels]


@contextmanager
def load_separate_fits(
    job: SeriesJob, items: Sequence[SeriesItem], labels: Sequence[str], argument_name: str, thread_count: int | None
) -> Iterator[list[SeparateFit]]:
    """The values of their parameters are restored afterwards: see `series_job.fit_without_side_effects`."""

    def load_fit(task: Task, row: Row, details: dict[str, Any]) -> SeparateFit:
        problem = job.load_problem(task)
        columns = job.get_stored_columns(problem, task, details)
        indices = np.array(find_shared_indices(labels, columns, f"For {task.path.name}, {argument_name}"))
        evaluator = build_evaluator(problem, thread_count)
        values = [[row[column] for column in columns], *details.get("other_solutions", ())]
        minima = evaluator.space.normalize(np.array(values, float))
        # Every curve repeats the priors that involve no local parameter.
        prior_jacobian = evaluator.prior.compute_jacobian(minima[:1])[0, 1:]
        prior_weights = np.where(np.delete(prior_jacobian, indices, axis=0).any(axis=0), 1, 1 / len(items))
        subproblem = Subproblem(evaluator, indices, np.arange(len(indices)), len(indices), prior_weights)
        with preserve_parameter_values(problem):
            state = SubproblemState.from_minimum(subproblem, evaluate_reference(evaluator, minima[0]))
        # Version 0.1.0 stored no error scale.
        variance = float(row.get("error_scale") or 0) ** 2 or max(1.0, float(row["chisq"] or 1))
        return SeparateFit(state, minima, variance, row["status"] == Status.SETTLED)

    fits = [load_fit(*item) for item in items]
    with ExitStack() as stack:
        stack.enter_context(limit_blas_threads())
        for fit in fits:
            stack.enter_context(preserve_parameter_values(fit.state.evaluator.problem))
        yield fits
