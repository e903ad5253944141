"""From a bare curve to a fitted model."""

import ast
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.fitting.settings import FitSettings
from refl1d_ml.measurements.load import load
from refl1d_ml.numerics.parallel import limit_blas_threads
from refl1d_ml.options import check_integer
from refl1d_ml.progress import show_progress, throttle_messages
from refl1d_ml.selection.built_model import BuiltModel
from refl1d_ml.selection.choice import choose_model
from refl1d_ml.selection.search import ModelSearch
from refl1d_ml.selection.specification import MaterialName, derive_specification

MAX_LAYERS = 10
MAX_FILES = 16

type FileName = str | Path


@limit_blas_threads()
def build_model(
    files: FileName | Sequence[FileName],
    substrate: MaterialName | Sequence[MaterialName] | None = None,
    *,
    ambient: MaterialName | Sequence[MaterialName] | None = None,
    radiation: str | None = None,
    layers: int | tuple[int, int] = (0, 5),
    known_layers: Sequence[tuple[MaterialName, float]] = (),
    spin: str | Sequence[str] | None = None,
    samples: int = 0,
    seed: int | None = None,
    threads: int | None = None,
    **load_options: Any,
) -> BuiltModel:
    """Fit slab models with each number of layers to one sample's curves, and choose one by its evidence.

    files: one data file, or several contrasts or angles of one sample.
    substrate, ambient: a formula, a formula with @density, or an SLD in 1e-6/Å²; one, or one for each file. By default
        as an ORSO header states them; the ambient medium is otherwise air. "water" is any mixture of H2O and D2O.
    radiation: "neutron" or "xray". By default as the file states it, or as its critical edge suggests.
    layers: the number of unknown layers, or its lowest and highest value.
    known_layers: (material, thickness in Å) from the substrate up, such as [("SiO2", 15)]. Both are refined.
    spin: as for `load`, where the files do not state it; one, or one for each file.
    samples, seed, threads: as for `fit`.
    load_options: passed to `load` for each file.

    Raises InputError for a file or an argument that cannot be used.
    """
    paths = [Path(file).expanduser().absolute() for file in _make_list(files)]
    check_integer("The number of files", len(paths), 1, MAX_FILES)
    layer_counts = _check_layer_counts(layers)
    seed = int(np.random.randint(2**31)) if seed is None else seed
    settings = FitSettings("auto", samples, seed, threads, False, None)
    check_integer("samples", samples, 0, math.inf)
    load_options = {name: _make_literal(name, value) for name, value in load_options.items()}
    with _suppress_load_warnings() as warnings:
        media = _make_list(substrate), _make_list(ambient)
        specification = derive_specification(
            paths, *media, radiation, known_layers, _add_spins(load_options, spin, len(paths))
        )
        rng = np.random.default_rng(seed)
        search = ModelSearch(specification, layer_counts, rng, threads, throttle_messages(show_progress))
        return choose_model(search, search.run(), settings, warnings)


def _make_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _add_spins(options: dict[str, Any], spin: Any, file_count: int) -> list[dict[str, Any]]:
    """The options of `load` for each file."""
    if len(spins := _make_list(spin)) not in (0, 1, file_count):
        raise InputError(f"spin= has {len(spins)} states for {file_count} file(s). Give one, or one for each.")
    return (
        [options | {"spin": state} for state in spins * (file_count // len(spins))] if spins else [options] * file_count
    )


def _make_literal(name: str, value: Any) -> Any:
    """The script repeats each option of `load`."""
    try:
        with np.printoptions(legacy="1.25"):  # NumPy's scalars as plain numbers
            return ast.literal_eval(repr(value))
    except ValueError, SyntaxError:
        raise InputError(f"{name}={value!r} is invalid. Expected finite numbers, text or None.") from None


def _check_layer_counts(layers: Any) -> range:
    limits = _make_list(layers)
    if len(limits) not in (1, 2):
        raise InputError(f"layers={layers!r} is invalid. Expected a number of layers, or the lowest and the highest.")
    for limit, minimum in zip(limits, (0, limits[0]), strict=False):
        check_integer("layers=", limit, minimum, MAX_LAYERS)
    return range(limits[0], limits[-1] + 1)


@contextmanager
def _suppress_load_warnings() -> Iterator[list[str]]:
    """Yields the list that receives them. A file is loaded several times, and the result reports its warnings once."""
    logger, messages = logging.getLogger(load.__module__), []

    def collect_message(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logger.addFilter(collect_message)
    try:
        yield messages
    finally:
        logger.removeFilter(collect_message)
