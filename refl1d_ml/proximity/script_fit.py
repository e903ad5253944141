"""The fit of the script as it is written, which gives the starting points of both hypotheses."""

from functools import cached_property
from typing import Any

import numpy as np

from refl1d_ml.fitting.driver import fit
from refl1d_ml.fitting.estimate import get_chisq_per_nllf
from refl1d_ml.fitting.result import FitResult, Status
from refl1d_ml.forward.factory import build_evaluator
from refl1d_ml.optimize.distinct_minima import find_distinct_minima
from refl1d_ml.optimize.multistart import MultistartSearch
from refl1d_ml.seeding.discovery import find_seeders

# An imperfect sample misfits the script, which makes an unlimited search run several times as long.
MAX_FITS_PER_SQUARED_PARAMETER = 1.0
MIN_FIT_LIMIT = 128


class ScriptFit:
    """A limited search. `result` completes it with a whole fit and its diagnostics, which few verdicts need."""

    def __init__(self, problem: Any, seed: int) -> None:
        """It changes the parameter values of `problem`."""
        self._problem, self._seed = problem, seed
        evaluator = build_evaluator(problem)
        space = evaluator.space
        self.values = np.clip(problem.getp(), *space.limits)[None]  # (minimum, parameter), the best first
        max_fit_count = max(MAX_FITS_PER_SQUARED_PARAMETER * space.parameter_count**2, MIN_FIT_LIMIT)
        search: MultistartSearch = MultistartSearch(
            evaluator, np.random.default_rng(seed), lambda: search.fit_count >= max_fit_count
        )
        search.run(space.normalize(self.values), find_seeders(evaluator, getattr(problem, "ml_net", "auto")))
        search.should_stop = lambda: False
        minima = find_distinct_minima(search) if len(search.costs) else []
        if minima and np.isfinite(minima[0].nllf + evaluator.prior.compute_cost(minima[0].point[None])[0]):
            self.values = space.denormalize(np.array([minimum.point for minimum in minima]))
            self.chisq = get_chisq_per_nllf(problem) * minima[0].nllf
        else:
            self.run_full_fit()  # raises InputError with the cause, unless it finds a feasible point

    @cached_property
    def result(self) -> FitResult:
        self._problem.setp(self.values[0])
        result = fit(self._problem, seed=self._seed, train=False)
        if result.status == Status.STOPPED:
            raise KeyboardInterrupt
        return result

    def run_full_fit(self) -> None:
        """Replace `values` and `chisq` by those of `result`."""
        self.values, self.chisq = np.array([solution.x for solution in self.result.solutions]), self.result.chisq
