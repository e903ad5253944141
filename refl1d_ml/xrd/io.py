"""Reads frames, masks, pixel lists and tables into patterns."""

import io
import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refl1d_ml.arrays import BoolArray
from refl1d_ml.batch.inputs import split_selector
from refl1d_ml.errors import InputError
from refl1d_ml.storage import check_file, read_file
from refl1d_ml.xrd.geometry import convert_to_q, load_geometry
from refl1d_ml.xrd.integration import Frame, Pattern, PixelList, Table
from refl1d_ml.xrd.stacks import MAX_PIXELS, Stack, check_pixel_count, open_stack

type Source = str | os.PathLike[str] | NDArray[Any]

_MAX_TABLE_BYTES, _MAX_PONI_BYTES = 64 * 2**20, 2**20
_MIN_SECTOR_COUNT, _MIN_ROW_COUNT = 4, 50
_PIXEL_ARRAY_NAMES = ("tth_deg", "azi_deg", "counts")
# pyFAI names the unit of the first column in the last line of its header.
_UNIT_PATTERN = re.compile(r"^#\s*(q_nm\^-1|q_A\^-1|2th_rad|2th_deg)\s", re.MULTILINE)
# In metres: `"wavelength": 1.4e-11` in JSON, or `Wavelength: 1.4e-11` from older versions.
_WAVELENGTH_PATTERN = re.compile(r'^#\s*"?wavelength"?:\s*(\d\.?\d*e-1[012])\b', re.MULTILINE | re.IGNORECASE)
_Q_UNITS = {"q_nm^-1": 0.1, "q_A^-1": 1.0}


@dataclass(frozen=True)
class ReaderConfig:
    """How to read each input of a series. It holds no paths, so that cluster workers can use it."""

    poni: bytes | None = None
    wavelength: float | None = None
    mask: BoolArray | None = None
    flip: bool = False
    flip_left_right: bool = False
    index: int | None = None
    is_command_line: bool = False
    """Whether error messages name flags or Python arguments."""

    def __post_init__(self) -> None:
        poni, wavelength = self._format_name("poni"), self._format_name("wavelength")
        if self.poni is not None and self.wavelength is not None:
            raise InputError(f"give {poni} for frames or {wavelength} for tables, not both")
        if self.wavelength is not None:
            _check_wavelength(self.wavelength, wavelength)
        if self.poni is not None:
            load_geometry(self.poni)
            return
        for name in ("mask", "flip", "flip_left_right", "index"):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise InputError(f"{self._format_name(name)} requires {poni}: it applies only to detector frames")

    def read(self, source: Source) -> Pattern:
        """One pattern. A stack of frames requires `index`."""
        if self.poni is not None:
            with _open_source(source) as stack:
                if self.index is None and stack.frame_count > 1:
                    raise InputError(
                        f"the input has {stack.frame_count} frames. Select one with index, or use predict_frames"
                    )
                if not 0 <= (self.index or 0) < stack.frame_count:
                    name = self._format_name("index")
                    raise InputError(f"{name} must be from 0 to {stack.frame_count - 1}; got {self.index}")
                return self.make_frame(stack.read_frame(self.index or 0))
        if isinstance(source, np.ndarray):
            if source.dtype.kind not in "buif":
                raise InputError(f"a table must be an array of numbers; got dtype {source.dtype}")
            return self._make_table(source.astype(float), self.wavelength)
        return (
            self._read_pixel_list(Path(source)) if Path(source).suffix.lower() == ".npz" else self._read_table(source)
        )

    def iter_patterns(self, source: Source) -> Iterator[Pattern]:
        """Every frame of a stack, or else the one pattern of `source`."""
        if self.poni is None:
            yield self.read(source)
            return
        with _open_source(source) as stack:
            for index in range(stack.frame_count):
                yield self.make_frame(stack.read_frame(index))

    def make_frame(self, counts: NDArray[Any]) -> Frame:
        assert self.poni is not None
        _check_image(counts)
        if self.mask is not None and self.mask.shape != counts.shape:
            name = self._format_name("mask")
            raise InputError(f"{name} must have the frame's shape {counts.shape}; got {self.mask.shape}")
        view = np.s_[:: -1 if self.flip else 1, :: -1 if self.flip_left_right else 1]
        mask = self.mask
        if np.ma.is_masked(counts):
            mask = np.ma.getmaskarray(counts) | (False if mask is None else mask)
        return Frame(np.asarray(counts)[view], self.poni, None if mask is None else mask[view])

    def _format_name(self, argument: str) -> str:
        return "--" + argument.replace("_", "-") if self.is_command_line else argument

    def _make_geometry_error(self, cause: str) -> InputError:
        poni, wavelength = self._format_name("poni"), self._format_name("wavelength")
        return InputError(f"{cause}. A detector frame requires {poni}; a table of 2θ requires {wavelength}")

    def _read_pixel_list(self, path: Path) -> PixelList:
        check_file(path, math.inf, "a pixel list")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > 24 * MAX_PIXELS:
                    raise ValueError(f"the limit is {MAX_PIXELS:,} pixels")
            with np.load(path, allow_pickle=False) as arrays:
                columns = np.stack([arrays[name].astype(np.float32).ravel() for name in _PIXEL_ARRAY_NAMES])
                wavelength = self.wavelength or float(arrays["wavelength_A"].item())
        except (ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} is not a pixel list ({error}). It must have {', '.join(_PIXEL_ARRAY_NAMES)} of equal "
                f"lengths, and wavelength_A unless {self._format_name('wavelength')} is given"
            ) from error
        _check_wavelength(wavelength, "wavelength_A")
        return PixelList(np.radians(columns[0]), np.radians(columns[1]), columns[2], wavelength)

    def _read_table(self, source: str | os.PathLike[str]) -> Table:
        from refl1d_ml.measurements.formats.delimited import read_table

        path = Path(split_selector(os.fspath(source))[0])
        text = read_file(path, _MAX_TABLE_BYTES, "a table").decode("utf-8-sig", errors="replace")
        if "\0" in text:
            raise self._make_geometry_error(f"{path} is not UTF-8 text")
        try:
            numbers: NDArray[Any] = np.loadtxt(io.StringIO(text or "?"), ndmin=2)  # Ten times faster, for plain tables.
        except ValueError:
            try:
                numbers = read_table(text)
            except InputError as error:
                raise InputError(f"{path} is not a table of 2θ and up to 999 intensities: {error}") from error
        if not (unit := _UNIT_PATTERN.search(text)):
            return self._make_table(numbers, self.wavelength)
        header_wavelength = float(match[1]) * 1e10 if (match := _WAVELENGTH_PATTERN.search(text)) else None
        return self._make_table(numbers, self.wavelength or header_wavelength, unit[1])

    def _make_table(self, numbers: NDArray[Any], wavelength: float | None, unit: str = "2th_deg") -> Table:
        """`numbers` is (row, column): 2θ or q in pyFAI's `unit`, and then the intensities."""
        if numbers.ndim == 2 and numbers.size:
            numbers = numbers[np.isfinite(numbers[:, 0])]
            numbers = numbers[:, : len(np.trim_zeros(np.isfinite(numbers).any(axis=0), "b"))]  # Trailing separators.
        if wavelength is None and unit not in _Q_UNITS:
            raise self._make_geometry_error("no geometry was given")
        if numbers.ndim != 2 or len(numbers) < _MIN_ROW_COUNT or numbers.shape[1] in (0, 1, _MIN_SECTOR_COUNT):
            raise InputError(
                f"a table must have at least {_MIN_ROW_COUNT} rows of 2θ in degrees, followed by the intensity (and "
                f"optionally its error) or by at least {_MIN_SECTOR_COUNT} sectors; got shape {numbers.shape}"
            )
        axis, rows = np.unique(numbers[:, 0], return_index=True)
        if len(rows) < 0.9 * len(numbers) or (unit == "2th_deg" and axis[-1] > 180):
            raise InputError(
                f"the first column must be 2θ in degrees, without repeats; got {len(rows)} distinct values from "
                f"{axis[0]:g} to {axis[-1]:g} in {len(numbers)} rows"
            )
        if unit in _Q_UNITS:
            q = axis * _Q_UNITS[unit]
        else:
            assert wavelength
            q = convert_to_q(axis if unit == "2th_rad" else np.radians(axis), wavelength)
        return Table(q, numbers[rows, 1 : 2 if numbers.shape[1] < _MIN_SECTOR_COUNT else None].T)


def read_poni(path: str | os.PathLike[str]) -> bytes:
    return read_file(Path(path), _MAX_PONI_BYTES, "a .poni file")


def read_mask(source: Source) -> BoolArray:
    """As in pyFAI, a pixel is omitted where the mask is not zero."""
    with _open_source(source) as stack:
        if stack.frame_count != 1:
            raise InputError(f"the mask must be one image; got {stack.frame_count}")
        image = stack.read_frame(0)
    _check_image(image)
    return np.asarray(image != 0)


@contextmanager
def _open_source(source: Source) -> Iterator[Stack]:
    if not isinstance(source, np.ndarray):
        path, selector = split_selector(os.fspath(source))
        with open_stack(Path(path), selector) as stack:
            yield stack
    elif source.ndim == 3 and source.shape[2] > 4:  # Otherwise the last axis is the color.
        yield Stack(len(source), source.__getitem__, [])
    else:
        yield Stack(1, lambda _: source, [])


def _check_image(image: NDArray[Any]) -> None:
    if image.ndim != 2 or image.dtype.kind not in "buif" or min(image.shape) < 2:
        raise InputError(f"a frame must be a 2-D array of numbers; got dtype {image.dtype} and shape {image.shape}")
    check_pixel_count(image.shape)


def _check_wavelength(wavelength: float, name: str) -> None:
    if not 0.02 < wavelength < 3:
        raise InputError(f"{name} must be from 0.02 to 3, in Å, which is 12.398 / energy in keV; got {wavelength}")
