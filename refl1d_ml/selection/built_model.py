"""What `build_model` returns."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from refl1d_ml.fitting.report import list_report_names, write_report
from refl1d_ml.fitting.result import FitResult
from refl1d_ml.selection.output_directory import SCRIPT_NAME, prepare_output_directory, write_record
from refl1d_ml.selection.ranking import COMPARISON_NAMES, ModelComparison
from refl1d_ml.selection.template import Template
from refl1d_ml.storage import write_atomically

REPORT_NAME = "model-ml.html"
FILE_NAMES = SCRIPT_NAME, *COMPARISON_NAMES, *list_report_names("model-ml")


@dataclass(frozen=True, eq=False)
class BuiltModel:
    result: FitResult  # the fit of the chosen model, with its log evidence
    comparison: ModelComparison  # the chosen model and its rivals
    is_resolved: bool  # False if the good models disagree, or none describes the data; `comparison.warnings` says which
    problem: Any = field(repr=False)  # the chosen model's FitProblem, at its best fit
    _template: Template = field(repr=False)

    @property
    def layer_count(self) -> int:
        """Known layers included."""
        return len(self._template.list_layers())

    @property
    def script(self) -> str:
        """The model as a refl1d script with the fitted values. It names the data files by their absolute paths."""
        return self._format_script([str(measurement.path) for measurement in self._template.measurements])

    def _format_script(self, paths: Sequence[str]) -> str:
        values = dict(zip(self.result.labels, self.result.x, strict=True))
        return self._template.format_script(values, paths)

    def __str__(self) -> str:
        return f"{self.comparison}\n\nChosen: {self.comparison.best.name}\n{self.result}"

    def _repr_html_(self) -> str:
        return self.comparison._repr_html_() + self.result._repr_html_()

    def to_dict(self) -> dict[str, Any]:
        """JSON values."""
        result = self.result
        parameters = zip(result.labels, result.x.tolist(), result.stderr.tolist(), strict=True)
        return self.comparison.to_dict() | {
            "is_resolved": self.is_resolved,
            "layer_count": self.layer_count,
            "chisq": result.chisq,
            "parameters": {label: {"value": value, "stderr": stderr} for label, value, stderr in parameters},
            "diagnostics": [{"code": item.code.value, "message": item.message} for item in result.diagnostics],
        }

    def save(self, output_directory: str | Path, overwrite: bool = False) -> Path:
        """Write model.py, a copy of the data and the reports. Returns the script's path.

        Raises InputError if that would replace a file that the user has written or edited, unless `overwrite`.
        """
        directory = Path(output_directory).expanduser()
        prepare_output_directory(directory, FILE_NAMES, overwrite)
        paths = [_copy_data(measurement.path, directory) for measurement in self._template.measurements]
        with write_atomically(directory / SCRIPT_NAME) as temporary_path:
            temporary_path.write_bytes(self._format_script(paths).encode())
        write_report(self.result, "model", (directory / REPORT_NAME).with_suffix(".json"), directory / REPORT_NAME)
        links = {REPORT_NAME: f"The fit of the chosen model: {self.comparison.best.name}", SCRIPT_NAME: "Its script"}
        self.comparison.write_report(directory, links)
        write_record(directory, self.to_dict(), FILE_NAMES)
        return directory / SCRIPT_NAME


def _copy_data(source: Path, directory: Path) -> str:
    """The copy's path relative to `directory`. A different file of the same name is never replaced."""
    content = source.read_bytes()
    target = directory / "data" / source.name
    if target.exists() and target.read_bytes() != content:
        target = directory / "data" / sha256(content).hexdigest()[:8] / source.name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
    return target.relative_to(directory).as_posix()
