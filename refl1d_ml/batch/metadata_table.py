"""A user's table of time, temperature, load or other quantities, to join to the rows of a batch."""

import csv
import io
import logging
import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from refl1d_ml.batch.job import Cell, Task
from refl1d_ml.errors import InputError
from refl1d_ml.storage import read_file

logger = logging.getLogger(__name__)

MAX_TABLE_BYTES = 64 << 20
_MAX_TITLE_LINES = 100
_SAMPLE_LINE_COUNT = 10
_FILE_COLUMN = re.compile(r"(data[ _]?)?(file[ _]?(name)?|name|path|input)", re.IGNORECASE)
_RUN_COLUMN = re.compile(r"run(?![a-z]|.?time)|run.?(n|id)|scan(?![a-z]|.?(time|rate))|numor|file", re.IGNORECASE)
_QUANTITY_COLUMN = re.compile(r"time|temp|^t$|[(\[/]", re.IGNORECASE)
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_TEXT_VALUE = re.compile(r"\d+[-:/.]\d.*|\S+\.[a-z]\w{1,4}|#?n/?a|none|-+", re.IGNORECASE)  # A time, a file or a gap
_GROUPED_NUMBER = re.compile(r"([-+]?\d{1,3}(?:([,. '])\d{3})+)(?!\2)[.,](\d+)")  # 1,310.25 or 1.310,25
_SPACE_GROUPED_INTEGER = re.compile(r"[-+]?\d{1,3}(?:[ ']\d{3})+")
_AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}")


@dataclass(frozen=True)
class MetadataTable:
    path: Path
    columns: list[str]
    rows: list[dict[str, Cell]]

    def join(self, tasks: Sequence[Task], part_column: str = "part") -> tuple[list[dict[str, Cell]], str]:
        """The table's values for each task, and a sentence that says how they were matched.

        The join is by file name if a column has the names, else by numbers in the names, else by order. A task that
        the table does not name gets no values. Raises `InputError` if the join is ambiguous.
        """
        paths = list(dict.fromkeys(task.path for task in tasks))
        file_column = self._find_file_column(paths)
        number_columns = {} if file_column else self._find_number_columns(paths)
        key_columns = [file_column] if file_column else list(number_columns)
        if not key_columns and (labelled := [name for name in self.columns if name.casefold().startswith("file")]):
            raise InputError(f"the column {labelled[0]!r} of {self.path} names none of the input files")
        part_column = next((column for column in self.columns if column.casefold() == part_column), part_column)
        has_parts = part_column in self.columns and any(task.part is not None for task in tasks)
        if not key_columns and not has_parts:
            if len(self.rows) != len(tasks):
                raise InputError(
                    f"{self.path} has {len(self.rows)} rows for {len(tasks)} results. "
                    "Give one row for each result, or add a column `file` with the file names"
                )
            return self.rows, f"{self.path.name} is joined by row order, since no column matches the file names."
        rows_by_key: dict[tuple[object, Cell], list[dict[str, Cell]]] = {}
        row_numbers = [tuple(_get_number(row, column) for column in number_columns) for row in self.rows]
        task_numbers = [tuple(field.get(task.path) for field in number_columns.values()) for task in tasks]
        for row, numbers in zip(self.rows, row_numbers, strict=True):
            name = _strip_zeros(_get_path(row[file_column]).name) if file_column else numbers
            rows_by_key.setdefault((name, row[part_column] if has_parts else None), []).append(row)
        part_counts = Counter((task.path, task.selector) for task in tasks)
        if not key_columns and len(part_counts) > 1:
            raise InputError(f"{self.path} needs a column `file`: {part_column} is ambiguous among several inputs")
        indices = {row[part_column] for row in self.rows} if has_parts else set()
        if 0 not in indices and 1 in indices and any(count in indices for count in part_counts.values()):
            raise InputError(f"the column {part_column!r} of {self.path} counts from 1. Give the first one the index 0")
        joined_rows = []
        is_in_order = bool(number_columns) and task_numbers == row_numbers and not has_parts
        for index, (task, numbers) in enumerate(zip(tasks, task_numbers, strict=True)):
            names = _list_names(task.path) if file_column else [numbers] * (None not in numbers)
            keys = [(name, task.part if has_parts else None) for name in names]
            rows = next((rows_by_key[key] for key in keys if key in rows_by_key), [])
            if len(rows) > 1 and file_column:  # Files in different directories may have the same name.
                rows = [row for row in rows if _has_suffix(task.path, _get_path(row[file_column]))] or rows
            if task.part is not None and not has_parts and len(rows) == part_counts[task.path, task.selector]:
                rows = [rows[task.part]]
            if is_in_order:  # Several files may have one number.
                rows = [self.rows[index]]
            if len(rows) > 1:
                raise InputError(f"{self.path} has {len(rows)} rows for {task.source}; expected one")
            joined_rows.append(
                {key: value for row in rows for key, value in row.items() if key not in (file_column, part_column)}
            )
        used = " and ".join(map(repr, [*key_columns, *[part_column] * has_parts]))
        return joined_rows, f"{self.path.name} is joined to the files by {used}."

    def _find_file_column(self, paths: Sequence[Path]) -> str | None:
        """The column that has most of the file names."""
        names = {name for path in paths for name in _list_names(path)}

        def count_names(column: str) -> int:
            cells = (row[column] for row in self.rows if isinstance(row[column], str))
            return len(names.intersection(_strip_zeros(_get_path(cell).name) for cell in cells))

        return column if count_names(column := max(self.columns, key=count_names)) else None

    def _find_number_columns(self, paths: Sequence[Path]) -> dict[str, dict[Path, float]]:
        """The columns that match a number in the file names, such as the run's, each with that number by file."""
        fields: dict[int, dict[Path, float]] = {}  # By the number's index in the name, from either end.
        for path in paths:
            texts = _NUMBER.findall(path.stem)
            for index in range(-len(texts), len(texts)):
                fields.setdefault(index, {})[path] = float(texts[index])
        matches = []
        for column in self.columns:
            values = {_get_number(row, column) for row in self.rows}
            for field in fields.values():
                if _is_key_column(column, values, numbers := set(field.values())):
                    matches.append((bool(_RUN_COLUMN.match(column)), len(values & numbers), column, field))
        columns: dict[str, dict[Path, float]] = {}
        for *_, column, field in sorted(matches, key=lambda match: match[:2], reverse=True):
            if field not in columns.values():
                columns.setdefault(column, field)
        return columns


def read_metadata_table(path: str | Path) -> MetadataTable:
    """Reads UTF-8 text with a header line, and cells separated by tabs, semicolons, commas or spaces."""
    path = Path(path)
    try:
        text = read_file(path, MAX_TABLE_BYTES, "a table").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the table as CSV UTF-8") from None
    try:
        header, *lines = _split_cells(text) or [[]]
    except (csv.Error, ValueError) as error:
        raise InputError(f"{path} is not a table: {error}") from None
    while header and not header[-1]:
        header.pop()
    if (
        not header
        or not all(header)
        or len(set(header)) < len(header)
        or any(isinstance(_parse_cell(c), float) for c in header)
    ):
        raise InputError(f"{path} must begin with a line of distinct column names; got {header}")
    rows = []
    for cells in lines:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"{path} begins with the column names {header}, but has {len(cells)} cells in {cells}")
        rows.append(
            {
                column: cell if _FILE_COLUMN.fullmatch(column) else _parse_cell(cell)
                for column, cell in zip(header, cells, strict=False)
            }
        )
    decimal_marks = {
        max(",.", key=cell.rfind)
        for cells, row in zip(lines, rows, strict=True)
        for cell, value in zip(cells, row.values(), strict=False)
        if isinstance(value, float) and ("," in cell or "." in cell) and not _AMBIGUOUS_NUMBER.fullmatch(cell)
    }
    for index, column in enumerate(header):
        _check_numbers(path, column, [cells[index] for cells in lines], [row[column] for row in rows], decimal_marks)
    return MetadataTable(path, header, rows)


def _check_numbers(
    path: Path, column: str, texts: Sequence[str], values: Sequence[Cell], decimal_marks: set[str]
) -> None:
    """`decimal_marks` are those of the table's unambiguous numbers."""
    numbers = [text for text, value in zip(texts, values, strict=True) if isinstance(value, float)]
    for text in filter(_AMBIGUOUS_NUMBER.fullmatch, numbers):
        if text[-4] not in (decimal_marks or "."):
            raise InputError(
                f"{path} has {text!r} in the column {column!r}, where the {'comma' if ',' in text else 'point'} may "
                "group digits or mark decimals. Write numbers with a decimal point and without grouping"
            )
    if numbers and (words := [value for value in values if isinstance(value, str)]):
        logger.warning("%s has %r among the numbers of the column %r. It is kept as text.", path, words[0], column)


def _split_cells(text: str) -> list[list[str]]:
    """The header, then the data rows. The header may follow a title, and may be the last of some comment lines."""
    lines = [line for line in io.StringIO(text, newline=None) if line.strip(" \t\n,;") and not line.startswith("sep=")]

    def split_from(start: int, end: int | None = None) -> list[list[str]]:
        return _split_lines([lines[start].lstrip("# "), *(line for line in lines[start + 1 : end] if line[0] != "#")])

    for start in range(min(len(lines) - 1, _MAX_TITLE_LINES)):
        with suppress(csv.Error, ValueError):
            header, *rows = split_from(start, start + _SAMPLE_LINE_COUNT)
            name_count = len(list(filter(None, header)))
            is_aligned = all(len(row) >= name_count and not any(row[len(header) :]) for row in rows)
            is_last_comment = lines[start][0] != "#" or lines[start + 1][0] != "#"
            if is_aligned and is_last_comment and not _has_value(header) and all(map(_has_value, rows)):
                return split_from(start)
    return _split_lines([line for line in lines if line[0] != "#"])


def _has_value(cells: Sequence[str]) -> bool:
    return any(isinstance(_parse_cell(cell), float) or _TEXT_VALUE.fullmatch(cell) for cell in cells)


def _split_lines(lines: list[str]) -> list[list[str]]:
    delimiter = next((character for character in "\t;," if lines and character in lines[0]), None)
    if delimiter:
        return [[cell.strip() for cell in cells] for cells in csv.reader(lines, delimiter=delimiter)]
    rows = [[cell.strip('"') for cell in shlex.split(line, posix=False)] for line in lines]
    # A table of one column may have spaces in its header, as in `time (s)`.
    is_one_column = len(rows) > 1 and all(len(cells) == 1 for cells in rows[1:])
    return [[lines[0].strip()], *rows[1:]] if is_one_column else rows


def _parse_cell(cell: str) -> Cell:
    """A number, with a decimal point or a decimal comma; otherwise the text; None for an empty cell."""
    if "_" in cell:  # float() accepts 1_000, which here is more likely a file name.
        return cell
    text = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if match := _GROUPED_NUMBER.fullmatch(text):
        text = f"{match[1].replace(match[2], '')}.{match[3]}"
    elif _SPACE_GROUPED_INTEGER.fullmatch(text):
        text = re.sub("[ ']", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return cell or None
    return number if math.isfinite(number) else None


def _is_key_column(column: str, values: set[Cell], numbers: set[float]) -> bool:
    """Whether `values` agree with the `numbers` in the file names more than a time or a load would by chance."""
    common = numbers & values
    large_count = sum(number >= 100 for number in common)
    if _RUN_COLUMN.match(column):
        return large_count > 0 or (len(numbers) > 1 and 2 * len(common) > min(len(numbers), len(values)))
    # A long log of a quantity contains almost any number.
    count = max(len(numbers), len(values)) if _QUANTITY_COLUMN.search(column) else len(numbers)
    return len(numbers) > 1 and (numbers == values or 2 * large_count > count)


def _get_number(row: dict[str, Cell], column: str) -> Cell:
    """Also the only number in a text such as "run 12", except among file names, which must agree in full."""
    if not isinstance(cell := row[column], str):
        return cell
    numbers = _NUMBER.findall(cell if _NUMBER.fullmatch(cell) else _get_path(cell).stem)
    return float(numbers[0]) if len(numbers) == 1 and (numbers == [cell] or not _FILE_COLUMN.match(column)) else None


def _strip_zeros(name: str) -> str:
    return re.sub(r"(?<![\d.,])0+(?=\d)", "", name)


def _list_names(path: Path) -> list[object]:
    return [_strip_zeros(path.name), _strip_zeros(path.stem)]


def _get_path(cell: Cell) -> PureWindowsPath:
    return PureWindowsPath(str(cell))  # Accepts both separators.


def _has_suffix(path: Path, suffix: PureWindowsPath) -> bool:
    return path.absolute().parent.parts[len(path.absolute().parts) - len(suffix.parts) :] == suffix.parent.parts
