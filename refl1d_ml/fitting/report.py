"""The self-contained HTML report of a fit."""

import base64
import io
import json
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from refl1d_ml.fitting.html_fragments import format_diagnostics, format_paragraphs, format_table, format_warning
from refl1d_ml.fitting.result import FitResult
from refl1d_ml.fitting.serialization import serialize_result
from refl1d_ml.plots.fit import plot_fit, plot_q_shift_scan
from refl1d_ml.storage import write_atomically

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em; color: #222 }
img { max-width: 100% } table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1em 0 }
th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
th:first-child, td:first-child { text-align: left } p { overflow-wrap: anywhere }
.figure { overflow-x: auto } .figure img { min-width: 44em }
@media (max-width: 40em) { table { font-size: 12px } th, td { padding: .2em .3em; white-space: normal } }
"""
MIN_LISTED_CORRELATION, MAX_LISTED_PAIRS = 0.7, 10
OUT_OF_DATE = (
    "Out of date: the model was changed after this fit. This report shows the fit as it was made, and the other "
    "exported files show the changed model. Fit again to update it."
)


def list_report_names(stem: str) -> list[str]:
    """The files that `write_report` writes."""
    return [f"{stem}.{suffix}" for suffix in ("html", "json", "svg", "ort")]


def write_report(result: FitResult, name: str, json_path: Path, html_path: Path, is_out_of_date: bool = False) -> None:
    """Also writes the figure and the ORSO file, named like `html_path`."""
    record, snapshot = serialize_result(result), result.snapshot
    parts = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(name)}</title><style>{STYLE}</style><h1>{escape(name)}</h1>",
        format_warning(format_paragraphs([OUT_OF_DATE])) if is_out_of_date else "",
        format_diagnostics(result.diagnostics),
        format_paragraphs(result.describe_search()),
    ]
    if result.has_curves:
        figure = plot_fit(snapshot.curves, snapshot.profiles, result.chisq)
        svg = _render_svg(figure)
        parts.append(
            f'<div class="figure">{_format_image(svg, "Data, fit, residuals and SLD profile, with 95% bands")}</div>'
        )
        with write_atomically(html_path.with_suffix(".svg")) as temporary_path:
            temporary_path.write_bytes(svg)
        result.save_orso(html_path.with_suffix(".ort"))
    parts += [
        "<h2>Parameters</h2>",
        result.format_html_table(),
        *_format_posterior(result),
        *_format_q_shift(result),
        *_format_settings(result),
    ]
    parts += [format_table(["Package", "Version"], record["versions"].items()), "</html>"]
    texts = {json_path: json.dumps(record | {"out_of_date": is_out_of_date}), html_path: "\n".join(parts)}
    for path, text in texts.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")  # for a file name


def _format_posterior(result: FitResult) -> list[str]:
    """What ORSO's advice on reporting Bayesian analyses (arXiv:2207.10406) asks for, besides the priors."""
    if result.covariance is None:
        return []
    method = "the Hessian at the best fit (the Laplace approximation), truncated to the ranges"
    if statistics := result.sampling:
        method = (
            "{sample_count} samples from {chain_count} Markov chains, with a split R̂ of at most {r_hat:.3f} "
            "and an effective sample size of at least {effective_sample_size:.0f}"
        ).format(**statistics)
    description = (
        f"The likelihood is normal, with the error bars multiplied by {result.error_scale:.3g}. The priors are listed "
        f"below. Uncertainties, intervals and the shaded 95% bands come from {method}."
    )
    stderr = np.sqrt(np.diag(result.covariance)) + 1e-150
    correlations = np.triu(result.covariance / np.outer(stderr, stderr), 1)
    pairs = sorted(
        np.argwhere(np.abs(correlations) > MIN_LISTED_CORRELATION).tolist(), key=lambda pair: -abs(correlations[*pair])
    )
    rows = [
        (f"{result.labels[i]}; {result.labels[j]}", f"{correlations[i, j]:+.2f}") for i, j in pairs[:MAX_LISTED_PAIRS]
    ]
    return [format_paragraphs([description]), format_table(["Strongest correlations", ""], rows) if rows else ""]


def _format_q_shift(result: FitResult) -> list[str]:
    if not result.q_shift:
        return ["<h2>Δq</h2><p>The data call for no significant shift of Q.</p>"] if result.q_scan is not None else []
    parts = [
        f"<h2>Δq</h2><p>χ² is lowest for true Q = measured Q {result.q_shift:+.2e} Å⁻¹. The parameters above include "
        "this shift only if the model has a free q_offset or theta_offset.</p>"
    ]
    # A result of format version 1 has a scan in which the parameters do not follow the shift.
    if result.q_scan is not None and result.covariance is not None:
        parts.append(
            _format_image(_render_svg(plot_q_shift_scan(result.q_scan, result.q_shift)), "χ² against the shift")
        )
    return parts


def _format_settings(result: FitResult) -> list[str]:
    call = f"refl1d_ml.fit(problem, net={result.net!r}, seed={result.seed}, error_scale={result.error_scale:.6g})"
    rows = [(item.name, item.prior or f"fixed at {item.value:.12g}") for item in result.snapshot.parameters]
    return [
        "<h2>To repeat this fit</h2>",
        "<p>Load the script and data, give the parameters these ranges and fixed values, which include any changes "
        f"made after loading, and call <code>{escape(call)}</code>.</p>",
        format_table(["Parameter", "Prior or fixed value"], rows),
        format_paragraphs(f"Constraint: {constraint}" for constraint in result.snapshot.constraints),
    ]


def _render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _format_image(svg: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
