"""The grammar of a text file's header: column labels, and statements about one quantity. Other lines are prose."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from refl1d_ml.errors import InputError
from refl1d_ml.measurements.formats.delimited import Section, split_cells
from refl1d_ml.measurements.units import FWHM_PER_SIGMA, INVERSE_LENGTH_UNIT, parse_q_unit


class Role(StrEnum):
    Q = "Q"
    X = "x"  # Q, or the angle that `axis` names
    TWO_THETA = "2theta"
    THETA = "theta"
    ANGLE = "angle"  # θ or 2θ
    R = "R"
    DR = "dR"
    DQ = "dQ"
    ATTENUATOR = "attenuator"
    MONITOR = "monitor"  # or the counting time
    TRANSFORMED = "transformed"  # such as R·Q⁴ or log Q
    CALCULATED = "calculated"
    UNUSED = "-"


AXIS_ROLES = (Role.Q, Role.X, Role.TWO_THETA, Role.THETA, Role.ANGLE)
DEFAULT_ROLES = (Role.X, Role.R, Role.DR, Role.DQ)

_Q = "(?:qz?|qperp|momentumtransfer|scatteringvector)"
_R = "(?:(?:log|lg)(?:10)?)?(?:r|rq|rqz|ref|refl|reflectivity|reflectance|y|i|iq|int|intensity|counts?|cps)"
_R += "(?:[-+]{1,2}|up|down|[pm]{2}|[ud]{2})?"
_SPREAD = "(?:d|s|e|δ|σ|sd|std|sig|sigma|delta|err|error|unc|uncertainty|res|resolution|[fh]whm){1,3}"
_CALCULATED = "(?:theory|theo|fresnel|fit|fitted|model|calc|calculated|sim|simulated|simulation)"
_NAMES = {
    Role.Q: _Q,
    Role.X: "x",
    Role.TWO_THETA: "(?:(?:2|two|t)(?:th|theta|θ)|tt)(?:/?(?:omega|theta|ω|θ))?(?:/?deg|/?degrees)?",
    Role.THETA: "(?:th|theta|θ|omega|om|ω|alphai|αi|(?:inciden(?:t|ce)|grazing)angle)(?:/?deg|/?degrees)?",
    Role.ANGLE: "(?:scattering)?angle(?:/?deg|/?degrees)?|(?:omega|theta)/?2theta",
    Role.R: f"{_R}|countsperincidentcount",
    Role.DQ: f"{_SPREAD}(?:{_Q}|x)(?:/{_Q})?(?:{_SPREAD})?|(?:{_Q}|x){_SPREAD}|resolution|res|[fh]whm",
    Role.DR: f"{_SPREAD}{_R}(?:/{_R})?(?:{_SPREAD})?|{_R}{_SPREAD}|e|esd|err|error|uncertainty|sigma",
    Role.ATTENUATOR: "att|atten|attenuat(?:or|ion)(?:factor)?",
    Role.MONITOR: "monitor|timer|count(?:ing)?time",
    Role.CALCULATED: f"{_R}?{_CALCULATED}|{_CALCULATED}{_R}".replace(f"{_R}?", f"(?:{_R})?"),
    Role.UNUSED: "-?|l|λ|lambda|wavelength|time|index|point|temp|temperature|residuals?",
}
_TRANSFORMED = re.compile(
    rf"{_R}\W*q_?z?\W{{0,3}}4.*|{_R}\s*/\s*(?:r_?f|r?_?fresnel).*|ln\W*[ri]\W*|{_R}\W*%\W*|(?:log|log10|lg|ln)\W*qz?\W*"
)
_BRACKETS = re.compile(r"\((?:[^()]|\([^()]*\))*\)|\[[^]]*\]")
_WIDTHS = {
    r"(?:(?:1|one)[ -]?)?(?:sigma|σ|standard deviations?|std|rms)": 1.0,
    r"fwhm|full[ -]width(?: at half[ -]max(?:imum)?)?": FWHM_PER_SIGMA,
    r"hwhm|half[ -]width(?: at half[ -]max(?:imum)?)?": FWHM_PER_SIGMA / 2,
}
_COPULA = r"(?: values| column| units?)?(?:\s*[:=(\[]| is\b| are\b| in\b| as\b)"
_COPULA += r"\s*(?:(?:given|expressed|in|as|units of|an?|the) )*"
_UNIT_STATEMENT = re.compile(rf"(?:(?:units? of )?(?:qz?|momentum transfer){_COPULA}|units?\s*[:=]\s*)(.+?)[)\]. ]*")
_WIDTH_STATEMENT = re.compile(
    rf"(?:the )?(?:[dsδ]qz?|delta[ _]?qz?|q[ _]?res|(?:qz?[ -])?resolution|(?:4th|fourth) column|column 4){_COPULA}"
    r"(.+?)(?: \(?not .*)?[)\]. ]*"
)
_KEY_VALUE = re.compile(r"""[#%!\s"]*(extracted states|\w+)(?:"?\s*[:=]\s*|(?<=spin)[ _-])(.*)""", re.IGNORECASE)
_COLUMN_LINE = re.compile(r"[#%! ]*col(?:umn|\.)? ?(\d{1,3}) ?[:=]\s*(.{1,80})", re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.]*\s*")
_MAX_LABEL_LENGTH = 80
_MAX_STATEMENT_LENGTH = 400


@dataclass(frozen=True)
class Label:
    """A column's label. `role` is None for an unknown name."""

    text: str  # lowercase, with any unit
    name: str  # without the unit, spaces and punctuation
    role: Role | None

    @property
    def q_unit(self) -> float | None:
        """Over a column of Q, even a plain "nm" can only mean its inverse."""
        return parse_q_unit(self.text) or (0.1 if re.search("(?<![a-z0-9])nm(?![a-z])", self.text) else None)

    @property
    def width(self) -> float | None:
        widths = [width for pattern, width in _WIDTHS.items() if re.search(pattern, self.text)]
        return widths[0] if len(widths) == 1 else 1.0 if not widths and self.name == "sqz" else None


def parse_label(text: str) -> Label:
    text = text.lower().strip(" \t\"'")[:_MAX_LABEL_LENGTH]
    name = re.sub(r"^(log10|log|lg|sigma|σ|err|error)\s*\((\w+)\)", r"\1\2", text)
    name = re.sub(rf"(?: in |[ _/,]+)(?:{INVERSE_LENGTH_UNIT.pattern})", "", _BRACKETS.sub("", name))
    name = re.sub(r"[^\w/+-]|_|(?<=\w)-(?=\w)", "", name).rstrip("/")
    name = re.sub("(?<=.)(?:exp|meas|measured|data|obs|norm)$", "", name)
    if _TRANSFORMED.fullmatch(text):
        return Label(text, name, Role.TRANSFORMED)
    return Label(text, name, next((role for role, names in _NAMES.items() if re.fullmatch(names, name)), None))


def find_labels(section: Section) -> list[Label] | None:
    """The labels of the last header line that names the columns. There may be fewer than columns."""
    column_count = section.numbers.shape[1]
    fields = parse_fields(section.header)
    if isinstance(names := fields.get("columns"), list) and len(names) == column_count:
        units = fields.get("units")
        return _attach_units(names, units if isinstance(units, list) else [])
    numbered = {int(match[1]): match[2] for match in map(_COLUMN_LINE.match, section.header) if match}
    if len(numbered) > 1:
        return [parse_label(numbered.get(index + (0 not in numbered), "-")) for index in range(column_count)]
    lines = [line for line in section.header[-6:] if len(line) < _MAX_LABEL_LENGTH * (column_count + 1)]
    candidates = [_split_line(line, section.separator) for line in lines]
    for is_header in _is_complete_header, _is_partial_header, _is_delimited_header:
        for index in reversed(range(len(lines))):
            for cells, is_delimited in candidates[index]:
                if is_header(list(map(parse_label, cells)), column_count, is_delimited, index == len(lines) - 1):
                    below = candidates[index + 1] if index + 1 < len(lines) else []
                    return _attach_units(cells, next((row for row, _ in below if _is_unit_row(row, cells)), []))
    return None


def _is_complete_header(labels: list[Label], column_count: int, *_: bool) -> bool:
    """Every cell is a known name, and there is one for each column."""
    roles = {label.role for label in labels}
    has_axis = not roles.isdisjoint([*AXIS_ROLES, Role.TRANSFORMED])
    return len(labels) == column_count and None not in roles and has_axis and sum(bool(x.name) for x in labels) > 1


def _is_partial_header(labels: list[Label], column_count: int, is_delimited: bool, is_last: bool) -> bool:
    """The line starts with an axis, and has only known names, or has one for each column and is not prose."""
    named = [label for label in labels if label.role not in (Role.UNUSED, Role.MONITOR)]
    if len(named) < 2 or named[0].role not in AXIS_ROLES:
        return False
    if all(label.role for label in named):
        return any(label.role is Role.R for label in named)
    symbols = [
        label for label in named if label.role in (Role.DR, Role.DQ) and re.search("[qxy]|^.[ri]$|_", label.text)
    ]
    return len(labels) == column_count and (is_delimited or bool(symbols))


def _is_delimited_header(labels: list[Label], column_count: int, is_delimited: bool, is_last: bool) -> bool:
    """The line is directly above the data, and is laid out in the same columns."""
    has_names = all(re.match(r"\d?[^\W\d]", label.text) and ":" not in label.text for label in labels)
    return is_last and is_delimited and len(labels) == column_count and has_names


def _split_line(line: str, separator: str | None) -> list[tuple[list[str], bool]]:
    """The ways to split a line into cells, each with whether its delimiter is one that prose does not use."""
    line = re.sub(r"^(?:#l\s|[#%! ]*(?:columns?\b\s*[:=]?)?)", "", line.lower())
    line = re.sub(r"(?<!\S)\d:? (?=s?[qr])", "", line)  # as in "1 Qz  2 R"
    splits = [
        (split_cells(line, mark), mark == "\t" or (mark == separator and f"{mark} " not in line))
        for mark in dict.fromkeys((separator, "\t", ",", ";"))
        if mark and mark in line
    ]
    # Spaces may occur inside a name, before its unit, or inside the unit.
    joined = re.sub(r"\s+(?=[(\[/])|(?<=/)\s+|(?<=\b2) (?=th|θ)", "", line)
    joined = _BRACKETS.sub(lambda unit: unit[0].replace(" ", "_"), joined)
    splits += [(re.split(r"\s{2,}|\t", line.strip()), True), (joined.split(), False)]
    return [split for split in splits if not any(map(_NUMBER.fullmatch, split[0]))]


def _is_unit_row(cells: Sequence[str], names: Sequence[str]) -> bool:
    first_unit = next((cell.strip(' "()[]') for cell in cells if cell.strip()), "")
    is_unit = INVERSE_LENGTH_UNIT.fullmatch(first_unit) or first_unit in ("deg", "degrees", "°", "rad", "mrad")
    return len(cells) == len(names) and bool(is_unit)


def _attach_units(names: Sequence[object], units: Sequence[object]) -> list[Label]:
    padded = [*units, *[None] * len(names)]
    return [parse_label(f"{name} [{unit}]" if unit else str(name)) for name, unit in zip(names, padded, strict=False)]


def parse_fields(header: Sequence[str]) -> dict[str, object]:
    """The `key: value` lines. The values are JSON in the files of NIST's reduction."""
    fields: dict[str, object] = {}
    for match in filter(None, map(_KEY_VALUE.match, header)):
        key, value = match[1].lower(), match[2].partition(" #")[0].strip()
        fields[key] = value.strip("\"' ,;\t")
        with suppress(ValueError, RecursionError):
            fields[key] = json.loads(value)
    return fields


def find_stated_q_unit(header: Sequence[str]) -> float | None:
    """From a clause such as "Q in nm^-1"."""
    phrases = _match_clauses(header, _UNIT_STATEMENT)
    units = {parse_q_unit(phrase) for phrase in phrases if INVERSE_LENGTH_UNIT.fullmatch(phrase)}
    return _get_unique(units, "units for Q", "Q_unit")


def find_stated_width(header: Sequence[str]) -> float | None:
    """From a clause such as "dQ is a FWHM"."""
    phrases = _match_clauses(header, _WIDTH_STATEMENT)
    widths = {width for pattern, width in _WIDTHS.items() for phrase in phrases if re.fullmatch(pattern, phrase)}
    return _get_unique({*widths}, "width conventions for dQ", "FWHM")


def _match_clauses(header: Sequence[str], statement: re.Pattern[str]) -> list[str]:
    lines = (line.lower() for line in header if len(line) < _MAX_STATEMENT_LENGTH)
    clauses = (clause.strip('#%!" \t') for line in lines for clause in re.split(r"[,;]|\. | and ", line))
    return [match[1] for match in map(statement.fullmatch, clauses) if match]


def _get_unique(values: set[float | None], description: str, option: str) -> float | None:
    if len(values) > 1:
        raise InputError(f"The header states two {description}. Give {option}=.")
    return next(iter(values), None)
