"""Proximity verdicts as a batch: a row for each input of a script, and within it for each separately tested model."""

import io
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from refl1d_ml.batch.job import JobResult, Task, compute_digest
from refl1d_ml.compat import get_models
from refl1d_ml.errors import InputError
from refl1d_ml.forward.datasets import get_component_probes, get_probe_array
from refl1d_ml.inference.channel_terms import Efficiencies
from refl1d_ml.plots.proximity import draw_fits
from refl1d_ml.proximity.hypotheses import find_separate_models
from refl1d_ml.proximity.result import ProximityResult
from refl1d_ml.proximity.temperatures import find_temperature
from refl1d_ml.proximity.verdict import check_effort, proximity
from refl1d_ml.scripts.loader import Script
from refl1d_ml.scripts.staging import ScriptJob

_REVISION = 2  # of the method: a change invalidates stored verdicts


class ProximityJob(ScriptJob):
    """`JobResult.details` has the printed `summary`, the `model_name` and the `temperature_K`."""

    requires_file = False
    part_column = "measurement"

    def __init__(
        self,
        script: Script,
        arguments: Sequence[str],
        layer: str,
        effort: float,
        efficiencies: Efficiencies,
        *,
        has_inputs: bool,
        should_plot: bool,
    ) -> None:
        """Without `has_inputs`, the one task is the script itself, which receives only `arguments`."""
        super().__init__(script, arguments)
        check_effort(effort)
        self._layer, self._effort, self._efficiencies = layer, effort, efficiencies
        self._has_inputs, self._should_plot = has_inputs, should_plot
        self._inputs_by_digest: dict[str, tuple[Path, bool]] = {}  # each with whether it was a file

    def get_name(self, output_directory: Path) -> str:
        return f"{super().get_name(output_directory)}, proximity of {self._layer}"

    def compute_fingerprint(self) -> str:
        settings = _REVISION, super().compute_fingerprint(), self._layer, self._effort, asdict(self._efficiencies)
        return compute_digest(repr(settings).encode())

    def get_script_arguments(self, task: Task) -> list[str]:
        return super().get_script_arguments(task) if self._has_inputs else self.arguments

    def count_parts(self, task: Task) -> int | None:
        problem = self.load_problem(task)
        part_count = len(find_separate_models(problem, self._layer))
        digest = _compute_data_digest(problem)
        earlier, was_file = self._inputs_by_digest.get(digest, (task.path, False))
        if earlier != task.path and earlier.exists() == was_file:  # a watched file may have been renamed
            raise InputError(f"The script gives the same data for it as for {earlier}. It must load sys.argv[1].")
        self._inputs_by_digest[digest] = task.path, task.path.exists()
        return part_count or None

    def analyze_problem(self, problem: Any, task: Task) -> JobResult:
        name = task.path.name if self._has_inputs or not self.arguments else " ".join(self.arguments)
        model_index, model_name, temperature = None, "", find_temperature(problem, name)
        if task.part is not None:
            model_index = find_separate_models(problem, self._layer)[task.part]
            model = get_models(problem)[model_index]
            model_name = str(problem.freevars.names[model_index] if problem.freevars else model.name or model_index)
            temperature = find_temperature(model, f"{name}: {model_name}")
        result = proximity(problem, self._layer, model=model_index, effort=self._effort, **asdict(self._efficiencies))
        values, files = result.build_row(), {}
        message = values.pop("message")
        if self._should_plot:
            # The digest separates equal names in different directories.
            stem = re.sub(r"[^\w.-]+", "_", f"{name[:80]} {model_name[:80]}".strip())
            values["plot"] = f"fits/{stem}-{_compute_data_digest(problem)[:6]}{task.part or ''}.png"
            files[values["plot"]] = _render_plot(result)
        details = {"summary": result.summary, "model_name": model_name, "temperature_K": temperature}
        return JobResult(values, message=message, files=files, details=details)


def _compute_data_digest(problem: Any) -> str:
    probes = (probe for model in get_models(problem) for _, probe in get_component_probes(model.probe))
    return compute_digest(b"".join(get_probe_array(probe, "R").tobytes() for probe in probes))


def _render_plot(result: ProximityResult) -> bytes:
    from matplotlib.figure import Figure

    stream = io.BytesIO()
    draw_fits(Figure(), result.fits, result.headline, result.misfit_q_range).savefig(stream, format="png", dpi=100)
    return stream.getvalue()
