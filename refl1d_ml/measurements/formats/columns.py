"""Columns of text: assigns a role to each column, and converts it by its label."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from refl1d_ml.arrays import FloatArray
from refl1d_ml.errors import InputError
from refl1d_ml.measurements.dataset import Dataset, Scan, ScanAxis, parse_radiation, parse_spin_state
from refl1d_ml.measurements.formats import header
from refl1d_ml.measurements.formats.delimited import Section, read_sections
from refl1d_ml.measurements.formats.facilities import Dialect
from refl1d_ml.measurements.formats.header import AXIS_ROLES, DEFAULT_ROLES, Label, Role, parse_label
from refl1d_ml.measurements.formats.source import Source
from refl1d_ml.measurements.options import LoadOptions
from refl1d_ml.measurements.units import LENGTH_UNIT, parse_angle_unit, parse_length_unit

_COLUMNS_HINT = 'Name the columns in order, as in columns="Q dQ - R dR" or "2theta - timer counts", where - skips one.'
_SIDE_BY_SIDE = 'several curves side by side. Select one, as in columns="Q - - R dR".'
_SPIN_KEYS = ("polarization", "polarisation", "extracted states")
_NO_LABEL = parse_label("")


@dataclass(frozen=True)
class _Column:
    values: FloatArray  # (row,)
    label: Label  # the file's, which carries the unit


@dataclass(frozen=True)
class _Table:
    axis_role: Role
    axis: _Column
    columns: dict[Role, _Column]
    assumptions: tuple[str, ...]


def read_columns(source: Source, options: LoadOptions, dialect: Dialect) -> list[Dataset | Scan]:
    sections = read_sections(source.text)
    first_labels = header.find_labels(sections[0])
    first_fields = header.parse_fields(sections[0].header)
    entries: list[Dataset | Scan] = []
    for section in sections:
        table = _assign_roles(section, header.find_labels(section) or first_labels, options)
        table = _convert_intensity(table, source.path.suffix.lower() == ".log")
        fields = header.parse_fields(section.header)
        spin_label = next((fields[key] for key in _SPIN_KEYS if key in fields), None)
        if spin_label is None and parse_spin_state(fields.get("spin")):  # "Spin" also begins prose.
            spin_label = fields["spin"]
        fields = first_fields | fields
        if table.axis_role in (Role.Q, Role.X):
            statements = section.header if section is sections[0] else sections[0].header + section.header
            entries.append(_build_dataset(table, statements, fields, options, dialect).with_spin_label(spin_label))
        elif parse_spin_state(spin_label):
            raise InputError("An angle scan cannot have a spin state. Convert the angle to Q = 4π sin(θ) / λ.")
        else:
            entries.append(_build_scan(table, fields))
    if len(set(map(type, entries))) > 1:
        raise InputError("The file has sections in Q and sections in angle. Split it.")
    return entries


def _assign_roles(section: Section, labels: list[Label] | None, options: LoadOptions) -> _Table:
    numbers = section.numbers
    column_count = numbers.shape[1]
    file_labels = [*(labels or []), *[_NO_LABEL] * column_count][:column_count]
    assumptions = []
    if options.columns is not None:
        given = [parse_label(name) for name in options.columns.replace(",", " ").split()]
        roles = [label.role for label in given]
        used = [role for role in roles if role is not Role.UNUSED]
        if len(roles) > column_count or len(set(used)) < len(used) or {None, Role.TRANSFORMED} & set(used):
            raise InputError(f"columns={options.columns!r} does not describe {column_count} columns. {_COLUMNS_HINT}")
        for index, label in enumerate(given):
            stated = file_labels[index]
            if label.role is Role.UNUSED or (label.role is stated.role and label.text == str(label.role).lower()):
                continue
            if stated.role in (None, Role.UNUSED, Role.X, Role.ANGLE):  # The file's label may still give the unit.
                label = replace(label, text=f"{label.text} {stated.text}")
            elif label.role is not stated.role:
                assumptions.append(f"columns= overrides the label {stated.text!r} of column {index + 1}.")
            file_labels[index] = label
    elif labels is None or len(labels) != column_count:
        roles = _get_positional_roles(numbers, labels or [], is_angle=options.axis not in (None, "Q"))
    else:
        roles = _get_labelled_roles(numbers, labels)
    indices = {role: index for index, role in reversed(list(enumerate(roles))) if role is not None}
    columns = {role: _Column(numbers[:, index], file_labels[index]) for role, index in indices.items()}
    requested = None if options.axis is None else Role(options.axis)
    axis_role = next((role for role in (requested, *AXIS_ROLES) if role in columns), None)
    if axis_role is None or Role.R not in columns:
        raise InputError(f"The file needs a column of Q or angle and a column of R. {_COLUMNS_HINT}")
    axis = columns.pop(axis_role)
    if requested and axis_role not in (requested, Role.X, Role.ANGLE):
        assumptions.append(f"axis={options.axis!r} overrides the column name {axis_role}.")
    elif not requested and axis_role is Role.ANGLE:
        raise InputError(f'The column {axis.label.text!r} could be θ or 2θ. Give axis="theta" or axis="2theta".')
    return _Table(requested or axis_role, axis, columns, tuple(assumptions))


def _get_labelled_roles(numbers: FloatArray, labels: list[Label]) -> list[Role | None]:
    roles = [label.role for label in labels]
    if Role.R not in roles and Role.CALCULATED in roles:  # a simulation
        roles[roles.index(Role.CALCULATED)] = Role.R
    has_numbers = np.isfinite(numbers).any(axis=0)
    unknown = [label.text for index, label in enumerate(labels) if label.role is None and has_numbers[index]]
    if unknown and not {Role.R, Role.DR, Role.DQ} <= set(roles):
        raise InputError(f"The column names {', '.join(map(repr, unknown[:6]))} are unknown. {_COLUMNS_HINT}")
    if Role.TRANSFORMED in roles and (Role.R not in roles or set(AXIS_ROLES).isdisjoint(roles)):
        text = labels[roles.index(Role.TRANSFORMED)].text
        raise InputError(f"The column {text!r} is not plain Q or R. Convert it, or select others with columns=.")
    r_names = [label.name for label in labels if label.role is Role.R]
    if len(r_names) > 1 and (len(set(r_names)) < len(r_names) or any(name[-1] in "+-pnmud" for name in r_names)):
        raise InputError(f"The file has {_SIDE_BY_SIDE}")
    return roles


def _get_positional_roles(numbers: FloatArray, labels: list[Label], *, is_angle: bool) -> list[Role | None]:
    """Q, R, dR, dQ, as in refl1d's load4, unless the labels or the numbers contradict that order."""
    has_numbers = np.isfinite(numbers).any(axis=0)
    start = int(np.argmax(has_numbers))  # Leading separators give empty columns.
    roles: list[Role | None] = [*[None] * start, *DEFAULT_ROLES][: numbers.shape[1]]
    named = [label.role for label in labels if label.name]
    if named:
        if start or named[1:4] != list(DEFAULT_ROLES[1 : len(named)]):
            raise InputError(f"The header has {len(named)} names for {numbers.shape[1]} columns. {_COLUMNS_HINT}")
        roles[0] = named[0]
    offsets = np.flatnonzero(has_numbers) - start
    if offsets[:4].tolist() != [0, 1, 2, 3][: len(offsets)] and offsets.tolist() != [0, 1, 3]:
        number = start + int(np.argmin(has_numbers[start:])) + 1
        raise InputError(f"Column {number} has no numbers, so the order is not Q, R, dR, dQ. {_COLUMNS_HINT}")
    table = numbers[:, start : start + min(4, len(offsets))]
    table = table[np.isfinite(table).all(axis=1)]
    if len(table) < 10 or table.shape[1] < 3:
        return roles
    _, second, third, *rest = table[np.argsort(np.abs(table[:, 0]))].T
    if (is_angle or roles[0] not in (None, Role.X, Role.Q)) and third.min() >= 1 and 10 * len(set(third)) < len(third):
        raise InputError(
            'Column 3 could be dR or an attenuator factor. Name it, as in columns="2theta counts attenuator".'
        )
    if _is_nondecreasing(second) or (rest and _is_nondecreasing(third) and np.ptp(third) and _is_decaying(rest[0])):
        raise InputError(f"The numbers contradict the default order Q, R, dR, dQ. {_COLUMNS_HINT}")
    # At small Q, only noise, which takes either sign, has a dR as large as R. No dQ decays like R.
    r, dr = second[: len(table) // 4], third[: len(table) // 4]
    if (r.min() > 0 and np.median(dr / r) > 0.5) or (rest and _is_decaying(rest[0])):
        raise InputError(f"Columns 3 and 4 are not like dR and dQ, and may hold {_SIDE_BY_SIDE}")
    return roles


def _is_nondecreasing(values: FloatArray) -> bool:
    """Whether a column, sorted by Q, is like dQ: positive, and smoothly rising or constant."""
    return bool(values.min() > 0 and np.mean(np.diff(values) >= 0) > 0.7 and np.median(values) >= values[0])


def _is_decaying(values: FloatArray) -> bool:
    return bool(np.median(values[: len(values) // 4]) > 10 * np.median(values[-len(values) // 4 :]))


def _convert_intensity(table: _Table, has_log_suffix: bool) -> _Table:
    """Convert log10 R to R, and a relative dR to an absolute one."""
    columns = dict(table.columns)
    r, dr = columns[Role.R], columns.get(Role.DR)
    is_labelled_log = r.label.name.startswith(("log", "lg"))
    assumptions = table.assumptions
    if is_labelled_log or np.mean(r.values < -1) > 0.3:
        if not is_labelled_log and not has_log_suffix:
            raise InputError('R is mostly below -1, like log R. If it is, name it, as in columns="Q logR dR".')
        if not is_labelled_log:
            assumptions += ('R is assumed to be log10 R, as in NCNR X-ray files. Give columns="Q logR dR" to confirm.',)
        r = columns[Role.R] = replace(r, values=10 ** np.minimum(r.values, 300))
        scale = r.values * np.log(10)
    else:
        scale = _get_error_scale(dr.label if dr else _NO_LABEL, r.values, 1.0)
    if dr:
        columns[Role.DR] = replace(dr, values=dr.values * scale)
    return replace(table, columns=columns, assumptions=assumptions)


def _get_error_scale(label: Label, values: FloatArray, absolute_scale: float) -> FloatArray:
    """A column such as dQ/Q or dR (%) is relative to `values`."""
    if "%" in label.text:
        return np.abs(values) / 100
    return np.abs(values) if "/" in label.name else np.full(len(values), absolute_scale)


def _build_dataset(
    table: _Table, statements: list[str], fields: dict[str, object], options: LoadOptions, dialect: Dialect
) -> Dataset:
    def find_statement(function: Callable[[list[str]], float | None], option: object) -> float | None:
        try:
            return function(statements)
        except InputError:
            if option is None:
                raise
        return None

    unit = table.axis.label.q_unit or find_statement(header.find_stated_q_unit, options.Q_unit)
    Q = table.axis.values * (unit or 1)
    dr, dq = table.columns.get(Role.DR), table.columns.get(Role.DQ)
    width = (dq and dq.label.width) or find_statement(header.find_stated_width, options.FWHM) or dialect.width
    to_sigma = 1 / (width or 1)
    angle = _read_field(fields, "angle", len(Q))
    if dialect.has_angle_column and Role.THETA in table.columns:
        angle = _convert_angle(table.columns[Role.THETA])
    return Dataset(
        Q,
        table.columns[Role.R].values,
        dr.values if dr else None,
        dq.values * _get_error_scale(dq.label, Q, (unit and dq.label.q_unit) or unit or 1) * to_sigma if dq else None,
        stated_q_unit=unit,
        stated_width=width,
        name=str(fields.get("data_set", fields.get("entry", ""))),
        radiation=parse_radiation(fields.get("radiation", fields.get("probe"))) or dialect.radiation,
        wavelength=_read_field(fields, "wavelength", len(Q)),
        wavelength_spread=_read_field(fields, "wavelength_resolution", len(Q), to_sigma),
        angle=angle,
        angle_spread=_read_field(fields, "angular_resolution", len(Q), to_sigma),
        assumptions=table.assumptions,
        warnings=(dialect.missing_dq_warning,) if dialect.missing_dq_warning and not dq else (),
    )


def _build_scan(table: _Table, fields: dict[str, object]) -> Scan:
    intensity, dr, attenuator = table.columns[Role.R], table.columns.get(Role.DR), table.columns.get(Role.ATTENUATOR)
    label, finite = intensity.label, intensity.values[np.isfinite(intensity.values)]
    assumptions = table.assumptions
    errors = dr.values if dr and (dr.values > 0).any() else None
    is_rate = re.search(r"cps|/\s*s|per s", label.text)
    is_labelled_counts = "count" in label.text and not is_rate
    if errors is None and not is_labelled_counts:
        if is_rate or (finite % 1).any():
            errors = np.full(len(intensity.values), np.nan)
        else:
            assumptions += (
                "The intensities are integers, and are assumed to be raw counts with dR = √N. "
                f'Give columns="{table.axis_role} counts" to confirm, or relative_dR=.',
            )
    if Role.DQ in table.columns:
        assumptions += ("The resolution column of an angle scan is not used. Give divergence=.",)
    wavelength = _read_field(fields, "wavelength", 1)
    is_raw = not is_rate and not (finite % 1).any()  # Other intensities are already divided by the monitor.
    monitor = table.columns.get(Role.MONITOR) if is_raw else None
    return Scan(
        _convert_angle(table.axis),
        ScanAxis.THETA if table.axis_role is Role.THETA else ScanAxis.TWO_THETA,
        intensity.values,
        attenuator.values if attenuator else 1.0,
        monitor.values if monitor else 1.0,
        errors=errors,
        is_normalized=bool(re.match("(?:log|lg)?(?:10)?r", label.name) and finite.max(initial=0) < 2),
        wavelength=None if wavelength is None else float(wavelength[0]),
        assumptions=assumptions,
    )


def _convert_angle(column: _Column) -> FloatArray:
    unit = re.search(r"\bm?rad", column.label.text)
    return column.values * parse_angle_unit(unit[0] if unit else None)


def _read_field(fields: dict[str, object], key: str, row_count: int, scale: float = 1.0) -> FloatArray | None:
    """(row,) from a header field that is a number, a number with a length unit, or a JSON list."""
    value = fields.get(key, "")
    if key == "wavelength" and (match := re.fullmatch(rf"([\d.]+)\s*({LENGTH_UNIT})", str(value).lower())):
        value, scale = match[1], parse_length_unit(match[2])
    with suppress(TypeError, ValueError):
        return np.broadcast_to(np.asarray(value, dtype=float), row_count) * scale
    return None
