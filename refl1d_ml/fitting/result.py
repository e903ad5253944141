"""What a fit returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.fitting.diagnostics import Diagnostic
from refl1d_ml.fitting.html_fragments import format_diagnostics, format_paragraphs, format_table, round_to_uncertainty
from refl1d_ml.fitting.posterior import interpolate_quantile
from refl1d_ml.fitting.snapshot import ParameterState, Snapshot, are_values_equal, read_parameters
from refl1d_ml.storage import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Status(StrEnum):
    SETTLED = auto()  # the termination criteria were met
    UNSETTLED = auto()  # the budget was spent before the best minimum was confirmed
    STOPPED = auto()  # by the user or a time limit


@dataclass(frozen=True, eq=False)
class Solution:
    """One minimum."""

    x: FloatArray  # (parameter,)
    chisq: float


@dataclass(frozen=True, eq=False)
class FitResult:
    """The best fit and what qualifies it. Every χ² is refl1d's own, per degree of freedom."""

    labels: tuple[str, ...]
    x: FloatArray  # (parameter,) in the order of `problem.labels()`
    stderr: FloatArray  # 1σ with `error_scale`, from the samples if there are any, else from the Hessian
    chisq: float
    nllf: float
    status: Status
    diagnostics: tuple[Diagnostic, ...]
    error_scale: float  # the factor on the data's error bars in `stderr`, `covariance` and `samples`
    solutions: tuple[Solution, ...]  # the distinct minima that fit about equally well, this one first
    on_bound: tuple[bool, ...]  # for each parameter
    q_shift: float  # 1/Å, true Q = measured Q + shift: as fitted, or else the shift that the data call for, or 0
    network: str | None  # the most specific one that gave starting points
    on_kernel: bool  # false if refl1d evaluated the model
    local_fits: int
    seed: int
    net: str  # as requested
    snapshot: Snapshot = field(repr=False)
    notes: tuple[str, ...] = ()
    log_evidence: float | None = None  # ln of the data's probability density under this model, if it was requested
    log_evidence_error: float | None = None  # 1σ
    covariance: FloatArray | None = field(default=None, repr=False)  # None in a result of format version 1
    quantiles: FloatArray | None = field(default=None, repr=False)  # as in `PosteriorSummary`; None likewise
    sampling: dict[str, float] | None = field(default=None, repr=False)  # the sampler's statistics
    q_scan: FloatArray | None = field(default=None, repr=False)  # (2, shift): Δq in 1/Å, and χ² on the kernel
    samples: Any = field(default=None, repr=False)  # bumps' MCMCDraw, if samples were requested
    versions: dict[str, str] | None = field(default=None, repr=False)  # of the packages, if the result was stored

    @property
    def at_bounds(self) -> tuple[str, ...]:
        """The labels of the parameters that are on a bound."""
        return tuple(label for label, is_at_bound in zip(self.labels, self.on_bound, strict=True) if is_at_bound)

    @property
    def message(self) -> str:
        """The diagnostics, the status and the notes."""
        status = ["The search settled."] if self.status is Status.SETTLED else []
        return "\n".join([*map(str, self.diagnostics), *status, *self.notes])

    @property
    def summary(self) -> str:
        return "\n".join([*map(str, self.diagnostics), *self.describe_search()])

    def describe_search(self) -> list[str]:
        """The lines of `summary` after the diagnostics."""
        network = f"seeded by the network {self.network}" if self.network else "without a network"
        evaluator = "the compiled kernel" if self.on_kernel else "refl1d's evaluator"
        scale = f"The uncertainties take the error bars {self.error_scale:.3g} times as large."
        evidence = "The log evidence is {:.2f} +/- {:.2f}."
        return [
            f"ml: chisq {self.chisq:.5g} after {self.local_fits} local fits on {evaluator}, {network}.",
            *(["The search settled."] if self.status is Status.SETTLED else []),
            *([scale] if round(self.error_scale, 2) != 1 else []),
            *([] if self.log_evidence is None else [evidence.format(self.log_evidence, self.log_evidence_error)]),
            *self.notes,
        ]

    @property
    def has_curves(self) -> bool:
        """Whether the problem is reflectometry, with curves and profiles to draw."""
        return bool(self.snapshot.curves)

    def matches(self, problem: Any) -> bool:
        """Whether `problem` still has this fit's values, ranges and cost."""
        stored, current = self.snapshot.parameters, read_parameters(problem)
        return (
            tuple(map(str, problem.labels())) == self.labels
            and are_values_equal(problem.getp(), self.x)
            and len(stored) in (0, len(current))
            and all(map(ParameterState.matches, stored, current, strict=False))
            and bool(np.isclose(problem.nllf(), self.nllf, rtol=1e-9))
        )

    def __str__(self) -> str:
        width = max(len(label) for label in self.labels)
        rows = zip(self.labels, self.x, self.stderr, strict=True)
        table = [f"{label:<{width}}  {value:12.6g} +/- {error:.2g}" for label, value, error in rows]
        return "\n".join([*map(str, self.diagnostics), *table, *self.describe_search()])

    def _repr_html_(self) -> str:
        return (
            format_diagnostics(self.diagnostics) + self.format_html_table() + format_paragraphs(self.describe_search())
        )

    def get_intervals(self, level: float = 0.95) -> FloatArray:
        """(parameter, 2): equal-tailed credible intervals. That of a parameter on a bound starts or ends there."""
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
        if self.quantiles is None:
            return self.x[:, None] + self.stderr[:, None] * ndtri([(1 - level) / 2, (1 + level) / 2])
        probabilities = (1 - level) / 2, (1 + level) / 2, 1 - level, level, 0.5
        low, high, lower_limit, upper_limit, median = (interpolate_quantile(self.quantiles, p) for p in probabilities)
        one_sided = np.where(self.x <= median, (self.x, upper_limit), (lower_limit, self.x))
        return np.where(self.on_bound, one_sided, (low, high)).T

    def format_html_table(self) -> str:
        others = self.solutions[1:]
        header = ["Parameter", "Value ± 1σ", "95% interval", "", *(f"χ² {solution.chisq:.5g}" for solution in others)]
        rows = []
        for index, (label, error, interval) in enumerate(
            zip(self.labels, self.stderr, self.get_intervals(), strict=True)
        ):
            numbers = [self.x[index], error, *interval, *(solution.x[index] for solution in others)]
            value, stderr, low, high, *other_values = (round_to_uncertainty(number, error) for number in numbers)
            rows.append(
                [label, f"{value} ± {stderr}", f"{low} to {high}", "on a bound" * self.on_bound[index], *other_values]
            )
        return format_table(header, rows)

    def plot(self, axes: Axes | Sequence[Axes | None] | None = None) -> Figure:
        """The data, fit, residuals and SLD profiles, with 95% bands, in a new pyplot figure or in `axes`.

        axes: one for the curves; two for the curves and the profiles; or three for curves, residuals and profiles.
            None in place of one omits that panel.
        """
        self._check_has_curves("plot()")
        from refl1d_ml.plots.fit import make_pyplot_figure, plot_fit

        return plot_fit(self.snapshot.curves, self.snapshot.profiles, self.chisq, axes, make_pyplot_figure)

    def save_orso(self, path: str | Path) -> None:
        """Write the data, the fitted curves and the sample model as an ORSO text file."""
        self._check_has_curves("save_orso()")
        from refl1d_ml.fitting.orso_export import format_fit_as_orso

        rows = zip(self.labels, self.x.tolist(), self.stderr.tolist(), strict=True)
        analysis = {
            "chisq": float(self.chisq),
            "status": str(self.status),
            "error_scale": self.error_scale,
            "diagnostics": [str(diagnostic) for diagnostic in self.diagnostics],
            "parameters": [{"name": label, "value": value, "stderr": error} for label, value, error in rows],
        }
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(format_fit_as_orso(self.snapshot, analysis), encoding="utf-8")

    def _check_has_curves(self, method_name: str) -> None:
        if not self.has_curves:
            raise InputError(f"{method_name} needs reflectivity curves, and this result has none.")
