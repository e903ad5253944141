"""The `ml` fitter and its registration. bumps always imports this module, so the driver loads only in `solve`."""

import logging
import math
import sys
import threading
import time
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

from bumps.fitters import ConsoleMonitor, DreamFit, FitBase, MonitorRunner

from refl1d_ml.errors import InputError
from refl1d_ml.plugin.console import print_escaped
from refl1d_ml.plugin.results import RESULT_KEY, set_thread_outcome
from refl1d_ml.plugin.settings import DEFAULTS, FITTER_ID, FITTER_NAME, SETTINGS, check_settings
from refl1d_ml.plugin.startup import get_module_name, import_bumps_module
from refl1d_ml.progress import MESSAGE_INTERVAL

if TYPE_CHECKING:
    from refl1d_ml.arrays import FloatArray

logger = logging.getLogger(__name__)

TYPICAL_FITS_PER_PARAMETER = 100


class MLFit(FitBase):
    """`refl1d_ml.fit` as a bumps fitter."""

    name = FITTER_NAME
    id = FITTER_ID
    settings: ClassVar = list(DEFAULTS.items())
    # The state is DREAM's or None: without the plugin, bumps loses a session's history over any other type.
    h5dump = staticmethod(DreamFit.h5dump)
    h5load = staticmethod(DreamFit.h5load)

    def solve(self, monitors: MonitorRunner, mapper: Any = None, **options: Any) -> tuple[FloatArray, float]:
        adapter = _MonitorAdapter(monitors)
        from refl1d_ml.fitting.driver import FitCallbacks, fit
        from refl1d_ml.plugin.problem_copy import select_problem_to_fit

        callbacks = FitCallbacks(adapter.should_stop, adapter.report_progress, adapter.report_message)
        options = {name: value for name, value in options.items() if name not in ("abort_test", "fit", RESULT_KEY)}
        try:
            check_settings(options)
            for name in sorted(options.keys() - SETTINGS.keys()):
                warnings.warn(f"The ml fitter ignores {name}; its options are {', '.join(SETTINGS)}.", stacklevel=3)
            original = getattr(threading.current_thread(), "problem", None)  # The server fits a copy of this.
            problem = select_problem_to_fit(self.problem, original)
            if problem is original:
                for monitor in monitors.monitors:
                    monitor.improvement_delta = math.inf  # The server sets the original to each improvement.
            self.result = fit(
                problem,
                options.get("ml_net"),
                options.get("ml_samples", 0),
                error_scale=options.get("ml_error_scale") or None,
                evidence=options.get("ml_evidence", False),
                threads=max(getattr(threading.current_thread(), "parallel", 0), 0) or None,
                callbacks=callbacks,
            )
        except InputError as error:
            set_thread_outcome(error)
            raise
        self.problem.setp(self.result.x)
        set_thread_outcome(self.result)
        self.state = monitors.history.fit_state = self.result.samples
        monitors(step=self.result.local_fits, point=self.result.x, value=self.result.nllf)
        return self.result.x, self.result.nllf

    def stderr(self) -> FloatArray:
        return self.result.stderr

    def cov(self) -> FloatArray | None:
        return self.result.covariance

    def show(self) -> None:
        print_escaped(self.result)  # bumps redirects this to the web UI's log.

    @classmethod
    def max_steps(cls, problem: Any = None, options: Any = None) -> int:
        """Return a typical number of local fits, for the progress bar."""
        return TYPICAL_FITS_PER_PARAMETER * (len(problem.getp()) if problem else 10)


class _MonitorAdapter:
    """The callbacks of a fit, in terms of bumps' monitors."""

    def __init__(self, monitors: MonitorRunner) -> None:
        self.monitors = monitors
        self.start_time = self.report_time = time.perf_counter()
        monitors.monitors = [
            _ProgressMonitor(monitor) if type(monitor) is ConsoleMonitor else monitor for monitor in monitors.monitors
        ]

    def should_stop(self) -> bool:
        elapsed = time.perf_counter() - self.start_time
        # The search reports after each round of local fits, which can take minutes on refl1d's evaluator.
        if time.perf_counter() - self.report_time > 2 * MESSAGE_INTERVAL:
            self.report_message(f"Still fitting, after {elapsed:.0f} s.")
        # MonitorRunner.stopping sees the time limit only after an update.
        return self.monitors.abort_test() or 0 < self.monitors.max_time < elapsed

    def report_progress(self, fit_count: int, x: FloatArray, nllf: float) -> None:
        self.report_time = time.perf_counter()
        self.monitors(step=fit_count, point=x, value=nllf)

    def report_message(self, message: str) -> None:
        self.report_time = time.perf_counter()
        logger.info(message)
        self.monitors.info(message)


class _ProgressMonitor(ConsoleMonitor):
    """Prints progress lines and messages, but not bumps' parameter tables, which have no uncertainties."""

    def __init__(self, monitor: ConsoleMonitor) -> None:
        super().__init__(monitor.problem, progress=monitor.progress_delta)
        self.progress_time = MESSAGE_INTERVAL - self.progress_delta  # A shorter fit prints no progress.

    def show_improvement(self, history: Any) -> None:
        pass

    def info(self, message: str) -> None:
        print_escaped(message)

    def final(self, history: Any, best: Any) -> None:
        pass


def register_fitter() -> None:
    # The legacy option table asserts on import that it knows the options of every registered fitter. If its import is
    # still in progress, adapt_legacy_options calls this function again.
    if hasattr(import_bumps_module("legacy_options"), "FIT_CONFIG"):
        sys.modules["bumps.fitters"].register(MLFit)


def unregister_fitter() -> None:
    """Remove `ml` from bumps' tables, so that --fit=ml is refused instead of running with some patches missing."""
    fitters = sys.modules["bumps.fitters"]
    if MLFit in fitters.FITTERS:
        fitters.FITTERS.remove(MLFit)
        fitters.FIT_AVAILABLE_IDS.remove(FITTER_ID)
        fitters.FIT_ACTIVE_IDS.remove(FITTER_ID)
    fit_options: Any = sys.modules.get(get_module_name("options"))
    if getattr(fit_options, "FITTER_DEFAULTS", {}).pop(FITTER_ID, None):
        fit_options.FITTERS = tuple(fitter for fitter in fit_options.FITTERS if fitter is not MLFit)


def adapt_legacy_options(options: Any) -> None:
    # The wx dialog, which SasView also uses, shares bumps' list of active fitters but cannot display new options.
    options.FIT_CONFIG.active_ids = [name for name in options.FIT_CONFIG.active_ids if name != FITTER_ID]
    register_fitter()


def adapt_fit_options(fit_options: Any) -> None:
    for name, setting in SETTINGS.items():
        fit_options.Setting(name, setting.label, setting.value_type, setting.description)
    if hasattr(fit_options, "FITTER_DEFAULTS"):  # From 1.0.5 on, bumps reads bumps.fitters instead.
        fit_options.FITTER_DEFAULTS.update(fit_options.get_fitter_defaults([MLFit]))
        fit_options.FITTERS = (*fit_options.FITTERS, MLFit)


register_fitter()
