"""The best fit of a refl1d model in seconds.

Python imports this package at start-up, to register the `ml` fitter, so every public name loads on first use.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from refl1d_ml import xrd as xrd
    from refl1d_ml.errors import InputError as InputError
    from refl1d_ml.fitting.driver import fit as fit
    from refl1d_ml.fitting.driver import seed as seed
    from refl1d_ml.fitting.result import FitResult as FitResult
    from refl1d_ml.measurements.instrument import with_instrument as with_instrument
    from refl1d_ml.measurements.load import load as load
    from refl1d_ml.measurements.log_experiment import LogExperiment as LogExperiment
    from refl1d_ml.measurements.oversampling import oversample_probe as oversample_probe
    from refl1d_ml.measurements.q_offset import with_q_offset as with_q_offset
    from refl1d_ml.plugin.selection import use as use
    from refl1d_ml.proximity.layers import add_proximity_layer as add_proximity_layer
    from refl1d_ml.proximity.layers import magnetize as magnetize
    from refl1d_ml.proximity.verdict import proximity as proximity
    from refl1d_ml.scripts.series import fit_series as fit_series
    from refl1d_ml.seeding.train import train as train
    from refl1d_ml.selection.builder import build_model as build_model
    from refl1d_ml.selection.comparison import compare_models as compare_models

_MODULES_BY_NAME = {
    "train": "seeding.train",
    "use": "plugin.selection",
    "fit": "fitting.driver",
    "fit_series": "scripts.series",
    "seed": "fitting.driver",
    "FitResult": "fitting.result",
    "build_model": "selection.builder",
    "compare_models": "selection.comparison",
    "load": "measurements.load",
    "oversample_probe": "measurements.oversampling",
    "with_instrument": "measurements.instrument",
    "with_q_offset": "measurements.q_offset",
    "LogExperiment": "measurements.log_experiment",
    "add_proximity_layer": "proximity.layers",
    "magnetize": "proximity.layers",
    "proximity": "proximity.verdict",
    "InputError": "errors",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "xrd":
        return import_module(f"{__name__}.xrd")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
