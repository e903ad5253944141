"""Selects the data sets or scans of a file, and combines them into the curves of one probe."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, permutations
from typing import Any

import numpy as np

from refl1d_ml.errors import InputError
from refl1d_ml.measurements.dataset import Dataset, Scan, ScanAxis, parse_spin_state
from refl1d_ml.measurements.options import ANGLE_AXES, FIELD_OPTIONS, DatasetKey, LoadOptions

_MAX_LISTED_COUNT = 12
_MIN_SEGMENT_Q_RATIO = 1.2  # between the Q ranges of two angles of incidence
# A spin state as a word of a data set's name
_SPIN_WORD = re.compile(
    r"(?<![^\s_(])(?<!ramp.)(?<!sweep.)(?:(?:up|down)(?:[ _-]?(?:up|down))?|[pm][pmo]|o[pm]|[ud]{2}|[-+]{2})(?![^\s_)])"
    r"|(?<![^\s_])[-+]$"
)


def select_datasets(datasets: list[Dataset], options: LoadOptions) -> list[Dataset]:
    """The requested sets. By default the stitched ones or else all, and in a polarized file those with a spin."""
    listing = _format_listing(datasets)
    datasets = _assign_spins_by_name(datasets)
    stitched = [dataset for dataset in datasets if re.search("(?<![a-z])stitched", dataset.name.lower())]
    if options.data_set is not None:
        datasets = _look_up(datasets, options.data_set)
    elif 0 < len(stitched) < len(datasets):
        message = f"Of the data sets {listing}, only the stitched ones are used. Select others with data_set=."
        datasets = [dataset.add_assumption(message) for dataset in stitched]
    if len(labels := {dataset.unknown_spin_label for dataset in datasets} - {None}) > 1:
        raise InputError(
            f"The spin labels {sorted(map(str, labels))} of the data sets {listing} are unknown. "
            "Select one state with data_set=, and give spin=."
        )
    if options.spin is not None:
        datasets = _override_spin(datasets, options.spin)
    else:
        message = "The spin label {!r} is unknown, and is read as unpolarized. Give spin=."
        datasets = [
            dataset.add_assumption(message.format(label)) if (label := dataset.unknown_spin_label) else dataset
            for dataset in datasets
        ]
    polarized = [dataset for dataset in datasets if dataset.spin]
    if 0 < len(polarized) < len(datasets):
        if options.data_set is not None:
            raise InputError(f"data_set={list(options.data_set)} mixes polarized and unpolarized sets of {listing}.")
        message = f"Of the data sets {listing}, those with no spin state are omitted. Select one with data_set=."
        datasets = [dataset.add_assumption(message) for dataset in polarized]
    if options.data_set is not None:
        return datasets
    groups = [group for group in _group_by_spin(datasets).values() if not _has_distinct_angles(group)]
    for group in groups:
        _check_overlap(group, listing)
    message = f"The data sets {listing} are assumed to be of one sample. Select some with data_set=."
    return [dataset.add_assumption(message) for dataset in datasets] if groups else datasets


def _assign_spins_by_name(datasets: list[Dataset]) -> list[Dataset]:
    """In ORSO files, later sets inherit the first one's header, and some writers vary only the name."""
    words = [_SPIN_WORD.findall(dataset.name.lower()) for dataset in datasets]
    spins = [parse_spin_state(word[-1]) if word else item.spin for word, item in zip(words, datasets, strict=True)]
    if len({item.spin for item in datasets}) > 1 or len(set(spins) - {None}) < 2 or datasets[0].radiation == "xray":
        return datasets
    message = "The spin state {} is taken from the name {!r}. If it is wrong, select with data_set= and give spin=."
    return [
        dataset if spin == dataset.spin else dataset.add_assumption(message.format(spin, dataset.name), spin=spin)
        for spin, dataset in zip(spins, datasets, strict=True)
    ]


def _check_overlap(group: list[Dataset], listing: str) -> None:
    """Refuses data sets of one spin state that are not the consecutive segments of a curve."""
    q_values = [q for dataset in group if (q := np.abs(dataset.Q[np.abs(dataset.Q) > 0])).size]
    ratio = _MIN_SEGMENT_Q_RATIO
    for (low, high), (part_low, part_high) in permutations({(q.min(), q.max()) for q in q_values}, 2):
        is_covered = low < ratio * part_low and part_high < ratio * high
        if is_covered and (part_low > ratio * low or high > ratio * part_high):
            raise InputError(
                f"One of the data sets {listing} covers the Q range of another, as a stitched curve covers its parts. "
                "Select either with data_set=."
            )
    if group[0].spin and any(upper < ratio * lower for lower, upper in pairwise(sorted(map(np.median, q_values)))):
        raise InputError(
            f"The spin state {group[0].spin} occurs twice over one Q range among the data sets {listing}. "
            "Select one set for each state with data_set=. If a label is wrong, select that set and give spin=."
        )


def select_scans(scans: list[Scan], options: LoadOptions) -> list[Scan]:
    """The requested scans. By default the coupled θ-2θ scans, which are stitched into one curve."""
    if options.data_set is not None:
        return _look_up(scans, options.data_set)
    indices = [index for index, scan in enumerate(scans) if scan.axis in ANGLE_AXES.values()]
    indices = indices or [index for index, scan in enumerate(scans) if scan.axis is ScanAxis.DETECTOR] or [0]
    selected = [scans[index] for index in indices]
    if len(scans) == 1:
        return selected
    message = (
        f"Of the scans {_format_listing(scans)}, the curve is made of {', '.join(map(str, indices))}. "
        "Select others with data_set=."
    )
    return [replace(selected[0], assumptions=(message, *selected[0].assumptions)), *selected[1:]]


def combine_datasets(datasets: list[Dataset], options: LoadOptions) -> list[Dataset]:
    """Drop the data sets that `Q_range` emptied, and concatenate those of each spin state."""
    datasets = [dataset for dataset in datasets if len(dataset.Q)]
    if not datasets:
        raise InputError(f"Q_range={options.Q_range} contains no point. Give the range in 1/Å.")
    if len({dataset.back_reflectivity for dataset in datasets}) > 1:
        raise InputError("Only some data sets have negative Q. Select one side with data_set=.")
    if datasets[0].spin is None:
        unused = sorted(options.probe_options.keys() & FIELD_OPTIONS)
        message = f"{' and '.join(unused)} has no effect on unpolarized data. Give spin= if they are polarized."
        return [dataset.add_warning(message) for dataset in datasets] if unused else datasets
    by_cross_section: dict[str, Dataset] = {}
    for spin, group in _group_by_spin(datasets).items():
        dataset = _concatenate(group)
        cross_section = _get_cross_section(str(spin))
        if cross_section in by_cross_section:
            raise InputError(
                f"The spin states {by_cross_section[cross_section].spin} and {spin} are different measurements of "
                f"the cross-section {cross_section}. Select one with data_set=."
            )
        if str(spin).startswith("o"):
            dataset = dataset.add_assumption(
                f"The spin state {spin} is fitted as {cross_section}, which assumes no spin flip and R = 1 at total "
                "reflection. Give intensity=0.5 if R is normalized to both spin states."
            )
        by_cross_section[cross_section] = dataset
    return [replace(dataset, spin=cross_section) for cross_section, dataset in by_cross_section.items()]


def _get_cross_section(spin: str) -> str:
    """As in refl1d, a measurement with only one spin selected counts as the non-spin-flip cross-section."""
    return 2 * spin.replace("o", "") if "o" in spin else spin


def _format_listing(entries: Sequence[Dataset | Scan]) -> str:
    names = [entry.name or getattr(entry, "spin", None) or "unnamed" for entry in entries[:_MAX_LISTED_COUNT]]
    listing = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
    return listing if len(entries) == len(names) else f"{listing}, ..., {len(entries) - 1}"


def _look_up[Entry: (Dataset, Scan)](entries: list[Entry], keys: Sequence[DatasetKey]) -> list[Entry]:
    """A name selects every entry that has it."""
    matches = [
        [index for index, entry in enumerate(entries) if key in (index, entry.name or str(index))] for key in keys
    ]
    if not keys or not all(matches):
        missing = [key for key, indices in zip(keys, matches, strict=True) if not indices]
        raise InputError(f"data_set={missing} is not in the file, which has {_format_listing(entries)}.")
    return [entries[index] for index in dict.fromkeys(index for indices in matches for index in indices)]


def _override_spin(datasets: list[Dataset], label: str) -> list[Dataset]:
    spin = parse_spin_state(label)
    stated = {dataset.spin for dataset in datasets} - {None}
    if len(stated) > 1:
        raise InputError(f"spin={label!r} labels one spin state, and the file has several. Select with data_set=.")
    if any(spin is None or _get_cross_section(str(other)) != _get_cross_section(spin) for other in stated):
        message = f"spin={label!r} overrides the spin state {stated.pop()} that the file states."
        datasets = [dataset.add_assumption(message) for dataset in datasets]
    return [replace(dataset, spin=spin) for dataset in datasets]


def _group_by_spin(datasets: list[Dataset]) -> dict[str | None, list[Dataset]]:
    groups: dict[str | None, list[Dataset]] = {}
    for dataset in datasets:
        groups.setdefault(dataset.spin, []).append(dataset)
    return groups


def _has_distinct_angles(datasets: list[Dataset]) -> bool:
    angles = {round(float(np.nanmean(dataset.angle)), 1) for dataset in datasets if dataset.angle is not None}
    return len(datasets) in (1, len(angles))


def _concatenate(datasets: list[Dataset]) -> Dataset:
    tables = [dataset.get_arrays() for dataset in datasets]
    arrays: dict[str, Any] = {
        field: np.concatenate([table[field] for table in tables]) if all(field in table for table in tables) else None
        for field in tables[0]
    }
    factors = {dataset.alternative_dQ_factor for dataset in datasets}
    combined = replace(
        datasets[0],
        **arrays,
        alternative_dQ_factor=factors.pop() if len(factors) == 1 else None,
        assumptions=tuple(dict.fromkeys(message for dataset in datasets for message in dataset.assumptions)),
        warnings=tuple(message for dataset in datasets for message in dataset.warnings),
    )
    return combined.select_rows(np.argsort(combined.Q, kind="stable"))
