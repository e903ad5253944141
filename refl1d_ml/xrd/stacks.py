"""Opens files of one or more detector frames, and reads one frame at a time."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import TiffImagePlugin as tiff
from PIL.TiffImagePlugin import TiffImageFile

from refl1d_ml.errors import InputError
from refl1d_ml.storage import check_file
from refl1d_ml.xrd.geometry import import_extra, suppress_logger

MAX_PIXELS = 64 * 10**6

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_SUFFIXES = {".h5", ".hdf5", ".hdf", ".nxs", ".nx"}  # A user block may precede the signature.
_EIGER_DATA_NAME = re.compile(r"data_\d+")
_CORRECTION_NAME = re.compile(r"mask|flat|dark|correction", re.IGNORECASE)
_MIN_FRAME_SIDE = 64  # Pixels, for the search for frames in an HDF5 file.
_MAX_HDF5_DEPTH = 8
_CHUNK_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Stack:
    frame_count: int
    read_frame: Callable[[int], NDArray[Any]]
    paths: list[Path]
    """Every file that holds a part of the stack."""


@contextmanager
def open_stack(path: Path, selector: str = "") -> Iterator[Stack]:
    """`selector` is the path of a dataset or a group in an HDF5 file. Read errors are raised as `InputError`."""
    check_file(path, math.inf, "a detector frame")
    with ExitStack() as resources:
        with _convert_errors(path):
            if _is_hdf5(path):
                stack = _open_hdf5(path, selector, resources)
            elif selector:
                raise InputError(f"{path} is not an HDF5 file, so it has no dataset {selector}")
            else:
                stack = _open_tiff_pages(path, resources) or _open_with_fabio(path, resources)

        def read_frame(index: int) -> NDArray[Any]:
            with _convert_errors(path):
                return stack.read_frame(index)

        yield Stack(stack.frame_count, read_frame, stack.paths)


def inspect_stack(path: Path, selector: str = "") -> tuple[int, list[Path]]:
    """The frame count and the paths of `open_stack`. Reads no pixels of a TIFF or CBF file."""
    check_file(path, math.inf, "a detector frame")
    if not selector:
        with ExitStack() as resources, _convert_errors(path):
            image = _open_tiff(path, resources)
            if path.suffix.lower() == ".cbf" or (image and _count_pages(image, path) == 1):
                return 1, [path]
    with open_stack(path, selector) as stack:
        return stack.frame_count, stack.paths


def check_pixel_count(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_PIXELS:
        raise InputError(f"the frame has shape {shape}; the limit is {MAX_PIXELS:,} pixels. Bin it")


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        # Pillow and fabio report each harmless irregularity of a header, for every frame of a series.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except InputError:
        raise
    except Exception as error:  # The readers have no common exception type.
        raise InputError(
            f"{path} is not a readable image ({error}). A table requires a wavelength in place of a .poni file"
        ) from error


@suppress_logger("fabio")
def _open_with_fabio(path: Path, resources: ExitStack) -> Stack:
    file = resources.enter_context(import_extra("fabio").open(str(path)))
    if getattr(file, "incomplete_file", False):
        raise OSError("the file is truncated")

    @suppress_logger("fabio")
    def read_frame(index: int) -> NDArray[Any]:
        frame = file.getframe(index) if index else file
        check_pixel_count(frame.shape or ())
        if frame.data is None:
            raise OSError("the file is corrupt or truncated")
        data = np.asarray(frame.data)
        if index and file.codec_name() == "edfimage":  # It keeps the data of every frame that was read.
            file._frames[index]._data = None
        return data

    return Stack(file.nframes, read_frame, [path])


def _open_tiff(path: Path, resources: ExitStack) -> TiffImageFile | None:
    with suppress(SyntaxError, OSError, ValueError):  # Another format.
        return TiffImageFile(resources.enter_context(path.open("rb")))
    return None


def _count_pages(image: TiffImageFile, path: Path) -> int:
    match = re.match(r"ImageJ=.*?images=(\d+)", str(image.tag_v2.get(tiff.IMAGEDESCRIPTION)), re.DOTALL)
    if match and int(match[1]) > image.n_frames:
        raise InputError(
            f"{path} is an ImageJ stack of {match[1]} frames with a directory for only {image.n_frames}, as ImageJ "
            "writes above 4 GB. Save it as an image sequence or as BigTIFF"
        )
    return image.n_frames


def _open_tiff_pages(path: Path, resources: ExitStack) -> Stack | None:
    """None unless the file is a TIFF of several pages, or of one that is a plain array.

    fabio finds only the first page of a compressed or big TIFF.
    """
    image = _open_tiff(path, resources)
    if image is None:
        return None
    check_pixel_count(image.size[::-1])  # fabio decompresses on opening.

    def read_frame(index: int) -> NDArray[Any]:
        image.seek(index)
        check_pixel_count(image.size[::-1])
        if (dtype := _get_plain_dtype(image)) is None:
            return np.asarray(image)
        shape = image.tag_v2[tiff.IMAGELENGTH], image.tag_v2[tiff.IMAGEWIDTH]
        return np.fromfile(path, dtype, math.prod(shape), offset=image.tag_v2[tiff.STRIPOFFSETS][0]).reshape(shape)

    page_count = _count_pages(image, path)
    return Stack(page_count, read_frame, [path]) if page_count > 1 or _get_plain_dtype(image) else None


def _get_plain_dtype(image: TiffImageFile) -> str | None:
    """The type of a page that is one uncompressed, contiguous array, which NumPy reads several times faster."""
    tags = image.tag_v2
    offsets, sizes = tags.get(tiff.STRIPOFFSETS, ()), tags.get(tiff.STRIPBYTECOUNTS, ())
    is_contiguous = bool(offsets) and np.array_equal(np.diff(offsets), sizes[:-1])
    bits = tags.get(tiff.BITSPERSAMPLE)
    is_grayscale = len(image.getbands()) == 1 and image.mode != "P"
    if not (is_contiguous and is_grayscale and tags.get(tiff.COMPRESSION, 1) == 1 and bits in ((8,), (16,), (32,))):
        return None
    kind = "uif"[tags.get(tiff.SAMPLEFORMAT, (1,))[0] - 1]
    return f"{'<' if tags.prefix == tiff.II else '>'}{kind}{bits[0] // 8}"


def _is_hdf5(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE or path.suffix.lower() in _HDF5_SUFFIXES


def _open_hdf5(path: Path, selector: str, resources: ExitStack) -> Stack:
    import_extra("hdf5plugin")  # Registers bitshuffle, LZ4 and the other filters that detectors use.
    file = resources.enter_context(import_extra("h5py").File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES))
    datasets = _find_frames(_get_member(file, selector) if selector else file, path)
    for dataset in datasets:
        if dataset.ndim < 2 or 0 in dataset.shape:
            raise InputError(f"{path}::{dataset.name} has shape {dataset.shape}; expected (..., row, column)")
        check_pixel_count(dataset.shape[-2:])
    starts = np.cumsum([0, *(math.prod(dataset.shape[:-2]) for dataset in datasets)])

    def read_frame(index: int) -> NDArray[Any]:
        position = int(np.searchsorted(starts, index, "right")) - 1
        dataset = datasets[position]
        return dataset[np.unravel_index(index - starts[position], dataset.shape[:-2])]

    paths = [path, *(data_path for dataset in datasets for data_path in _iter_data_paths(dataset))]
    return Stack(int(starts[-1]), read_frame, list(dict.fromkeys(paths)))


def _get_member(group: Any, name: str) -> Any:
    if (member := group.get(name)) is not None:
        return member
    if filename := getattr(group.get(name, getlink=True), "filename", None):
        raise InputError(f"{group.file.filename} links to {filename}, which is missing or unreadable")
    raise InputError(f"{group.file.filename} has no dataset {name}")


def _find_frames(node: Any, path: Path) -> list[Any]:
    """The datasets of a stack: `node` itself, the NeXus default signal, Eiger's data links, or the only image data."""
    if hasattr(node, "shape"):
        return [node]
    signal = node
    for _ in range(_MAX_HDF5_DEPTH):
        if signal is None or hasattr(signal, "shape"):
            break
        # Some writers store a string attribute as an array of one element.
        names = np.ravel(signal.attrs.get("signal", signal.attrs.get("default", ()))).tolist()
        signal = signal.get(names[0]) if names and isinstance(names[0], str | bytes) else None
    eiger_group = node.get("entry/data", node.get("data", node))
    if not hasattr(eiger_group, "shape") and (names := sorted(filter(_EIGER_DATA_NAME.fullmatch, eiger_group))):
        return [_get_member(eiger_group, name) for name in names]
    if _is_image_data(signal):
        return [signal]
    candidates = {dataset: name for name, dataset in _iter_image_data(node, node.name.rstrip("/"), 0)}
    stacks = [dataset for dataset in candidates if dataset.ndim > 2] or list(candidates)
    if len(stacks) != 1:
        names = [candidates[dataset] for dataset in stacks]
        found = f"several datasets of frames ({', '.join(names[:8])})" if names else "no dataset of frames"
        raise InputError(f"{path} has {found}. Name one, as in {path.name}::{names[0] if names else '/entry/data'}")
    return stacks


def _is_image_data(node: Any) -> bool:
    shape = getattr(node, "shape", None) or ()
    return len(shape) >= 2 and min(shape[-2:]) >= _MIN_FRAME_SIDE


def _iter_image_data(group: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Unlike h5py's `visititems`, follows links to other files."""
    for name in group:
        member = group.get(name)
        if member is None or _CORRECTION_NAME.search(name):
            continue
        if _is_image_data(member):
            yield f"{prefix}/{name}", member
        elif not hasattr(member, "shape") and hasattr(member, "keys") and depth < _MAX_HDF5_DEPTH:
            yield from _iter_image_data(member, f"{prefix}/{name}", depth + 1)


def _iter_data_paths(dataset: Any, depth: int = 0) -> Iterator[Path]:
    """The file of a dataset, and those behind it if it is virtual. HDF5 reads a missing source as the fill value."""
    path = Path(dataset.file.filename)
    yield path
    if not dataset.is_virtual or depth == _MAX_HDF5_DEPTH:
        return
    for file_name, dataset_name in dict.fromkeys((s.file_name, s.dset_name) for s in dataset.virtual_sources()):
        # HDF5 looks for a moved source beside the virtual file.
        source_path = path if file_name == "." else path.parent / file_name
        source_path = source_path if source_path.exists() else path.parent / source_path.name
        if not source_path.is_file():
            raise InputError(f"{path} links to {file_name}, which is missing")
        with import_extra("h5py").File(source_path, "r") as file:
            yield source_path
            yield from _iter_data_paths(_get_member(file, dataset_name), depth + 1)
