"""The normalized coordinates of the search."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from bumps.fitproblem import FitProblem

from refl1d_ml.arrays import BoolArray, FloatArray
from refl1d_ml.errors import InputError

PRIOR_RANGE_SIGMAS = 4.0  # half of the search range under a normal prior
UNIFORM_PRECISION = 12.0  # the inverse variance of the uniform distribution on [0, 1]
Q_SHIFT_UNIT = 1e-3  # 1/Å
MAX_Q_SHIFT = 1e-3  # 1/Å: the largest misalignment that is searched for


@dataclass(frozen=True)
class ParameterSpace:
    """A *point* has one coordinate for each free parameter, from 0 to 1 across its range, and one nuisance coordinate.

    The nuisance coordinate shifts the Q of every data set, in units of Q_SHIFT_UNIT: true Q = measured Q + shift. It
    is not part of the user's model, so `get_bounds` fixes it at zero unless `max_q_shift` is given.
    """

    labels: tuple[str, ...]
    low: FloatArray  # (parameter,) the search ranges, in the parameters' units
    high: FloatArray
    limits: FloatArray  # (2, parameter) hard limits; wider than the range, or infinite, under a normal prior
    discrete: BoolArray  # (parameter,)

    @classmethod
    def from_problem(cls, problem: FitProblem) -> Self:
        limits = np.array(problem.bounds(), float)
        low, high = limits.copy()
        labels = tuple(str(label) for label in problem.labels())
        # bumps also accepts problems that have labels and bounds but no Parameter objects.
        parameters = problem.parameters if isinstance(problem, FitProblem) else [None] * len(labels)
        for index, parameter in enumerate(parameters):
            prior: Any = getattr(parameter, "prior", None)
            if hasattr(prior, "std"):
                center, half_width = np.clip(prior.mean, *limits[:, index]), PRIOR_RANGE_SIGMAS * prior.std
                low[index], high[index] = np.clip([center - half_width, center + half_width], *limits[:, index])
            if high[index] == low[index]:
                raise InputError(
                    f"The range of {labels[index]!r} is empty: both bounds are {low[index]:g}. "
                    "Widen it, or fix the parameter."
                )
            if not np.isfinite(high[index] - low[index]):
                raise InputError(
                    f"The free parameter {labels[index]!r} has neither a finite range nor a prior: its bounds are "
                    f"{low[index]:g} and {high[index]:g}. Set both with .range(low, high), or use .dev(sigma)."
                )
        discrete = np.array([getattr(parameter, "discrete", False) for parameter in parameters], bool)
        return cls(labels, low, high, limits, discrete)

    @property
    def parameter_count(self) -> int:
        return len(self.labels)

    @property
    def coordinate_count(self) -> int:
        return self.parameter_count + 1

    @property
    def parameter_slice(self) -> slice:
        """The coordinates of the problem's free parameters."""
        return slice(0, self.parameter_count)

    @property
    def q_shift_index(self) -> int:
        """The nuisance coordinate."""
        return self.parameter_count

    @property
    def span(self) -> FloatArray:
        return self.high - self.low

    @property
    def range_precision(self) -> FloatArray:
        """(parameter,): the inverse variance of the uniform prior in normalized units; zero under a normal prior."""
        return UNIFORM_PRECISION * ((self.low == self.limits[0]) & (self.high == self.limits[1]))

    def get_bounds(self, max_q_shift: float = 0.0) -> FloatArray:
        """(2, coordinate). `max_q_shift` is in 1/Å."""
        return self.normalize(self.limits, np.array([-max_q_shift, max_q_shift]))

    def normalize(self, values: FloatArray, q_shift: FloatArray | float = 0.0) -> FloatArray:
        """From parameter values (..., parameter) and a Q shift (...) in 1/Å to points (..., coordinate)."""
        points = np.empty((*np.shape(values)[:-1], self.coordinate_count))
        points[..., self.parameter_slice] = (values - self.low) / self.span
        points[..., self.q_shift_index] = q_shift / Q_SHIFT_UNIT
        return points

    def denormalize(self, points: FloatArray) -> FloatArray:
        """From points (..., coordinate) to parameter values (..., parameter)."""
        values = self.low + points[..., self.parameter_slice] * self.span
        return np.rint(values, out=values, where=self.discrete).clip(self.limits[0], self.limits[1])

    def get_q_shift(self, points: FloatArray) -> FloatArray:
        """(...) in 1/Å."""
        return points[..., self.q_shift_index] * Q_SHIFT_UNIT

    def with_q_shift(self, points: FloatArray, q_shift: FloatArray | float) -> FloatArray:
        """A copy of `points` with this Q shift in 1/Å."""
        points = points.copy()
        points[..., self.q_shift_index] = q_shift / Q_SHIFT_UNIT
        return points

    def get_center(self) -> FloatArray:
        """(coordinate,): the middle of the ranges."""
        return self.with_q_shift(np.full(self.coordinate_count, 0.5), 0.0)

    def sample_uniform(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Points (count, coordinate), uniform over the ranges."""
        return self.normalize(self.low + self.span * rng.random((count, self.parameter_count)))


@contextmanager
def preserve_parameter_values(problem: FitProblem) -> Iterator[None]:
    values = problem.getp()
    try:
        yield
    finally:
        problem.setp(values)


def evaluate_or_nan(function: Callable[..., Any], *arguments: Any) -> Any:
    """As in bumps, a point at which the user's model raises has no finite cost."""
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except Exception:
        return np.nan
