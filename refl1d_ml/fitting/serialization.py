"""A fit's result as JSON values, for exports and session files."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.fitting import diagnostics
from refl1d_ml.fitting.diagnostics import Diagnostic, DiagnosticCode
from refl1d_ml.fitting.result import FitResult, Solution, Status
from refl1d_ml.fitting.snapshot import ParameterState, Snapshot, take_snapshot
from refl1d_ml.forward.parameter_space import preserve_parameter_values
from refl1d_ml.plots.records import Curve, Profile, SlabStack

FORMAT_VERSION = 2
_SCALARS = ("chisq", "nllf", "error_scale", "q_shift", "network", "on_kernel", "local_fits", "seed", "net")
_OPTIONAL_SCALARS = ("log_evidence", "log_evidence_error", "sampling")
_SEQUENCES = ("labels", "on_bound", "notes")
_ARRAYS = ("x", "stderr", "covariance", "quantiles", "q_scan")


def serialize_result(result: FitResult) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "diagnostics": encode_as_json_values(result.diagnostics),
        "status": result.status.value,
        "message": result.message,
        **{
            name: encode_as_json_values(getattr(result, name))
            for name in (*_SEQUENCES, *_ARRAYS, *_SCALARS, "solutions")
        },
        **{name: encode_as_json_values(getattr(result, name)) for name in _OPTIONAL_SCALARS},
        "versions": result.versions or get_package_versions(),
        "snapshot": encode_as_json_values(result.snapshot),
    }


def deserialize_result(record: dict[str, Any], problem: Any) -> FitResult:
    """`problem` supplies the curves and profiles that a record of version 1 lacks, if it is still the fitted one."""
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"The stored fit has format_version {record['format_version']}, and this refl1d-ml reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    if record["format_version"] == 1:
        record = _migrate_version_1(record, problem)
    snapshot = record["snapshot"]
    fields: dict[str, Any] = {name: record[name] for name in _SCALARS}
    fields |= {name: tuple(record[name]) for name in _SEQUENCES}
    fields |= {name: record.get(name) for name in _OPTIONAL_SCALARS}
    return FitResult(
        **fields,
        **_decode_arrays({name: record[name] for name in _ARRAYS}),
        status=Status(record["status"]),
        diagnostics=tuple(Diagnostic(DiagnosticCode(item["code"]), item["message"]) for item in record["diagnostics"]),
        solutions=tuple(Solution(**_decode_arrays(item)) for item in record["solutions"]),
        versions=record["versions"],
        snapshot=Snapshot(
            tuple(Curve(**_decode_arrays(item)) for item in snapshot["curves"]),
            tuple(Profile(**_decode_arrays(item)) for item in snapshot["profiles"]),
            tuple(ParameterState(**item) for item in snapshot["parameters"]),
            tuple(snapshot["constraints"]),
            tuple(SlabStack(**_decode_arrays(item)) for item in snapshot["stacks"]),
        ),
    )


def _migrate_version_1(record: dict[str, Any], problem: Any) -> dict[str, Any]:
    """Version 1 has unscaled uncertainties, no snapshot, and findings only in its message."""
    snapshot = Snapshot()
    if problem is not None and list(map(str, problem.labels())) == record["labels"]:
        with preserve_parameter_values(problem):
            if np.isclose(problem.nllf(np.array(record["x"])), record["nllf"], rtol=1e-6):
                snapshot = take_snapshot(problem, [np.array(solution["x"]) for solution in record["solutions"]])
    findings = diagnostics.diagnose_other_minima([solution["chisq"] for solution in record["solutions"][1:]])
    findings += diagnostics.diagnose_status(record["status"])
    findings += diagnostics.diagnose_range_bounds(list(np.compress(record["on_bound"], record["labels"])))
    added = {
        "diagnostics": diagnostics.sort_diagnostics(findings),
        "snapshot": snapshot,
        "covariance": None,
        "quantiles": None,
        "sampling": None,
    }
    return record | {"error_scale": 1.0} | encode_as_json_values(added)


@cache
def get_package_versions() -> dict[str, str]:
    packages = ("refl1d-ml", "refl1d", "bumps", "numpy", "numba")
    return {"Python": platform.python_version(), **{name: version(name) for name in packages}}


def encode_as_json_values(value: Any) -> Any:
    if isinstance(value, np.ndarray | float):  # JSON has no infinity or NaN
        return np.where(np.isfinite(value), value, np.array(None)).tolist()
    if isinstance(value, tuple):
        return [encode_as_json_values(item) for item in value]
    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict):
        return {name: encode_as_json_values(item) for name, item in value.items()}
    return encode_as_json_values(vars(value)) if hasattr(value, "__dataclass_fields__") else value


def _decode_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value, float) if isinstance(value, list) else value for name, value in fields.items()}
