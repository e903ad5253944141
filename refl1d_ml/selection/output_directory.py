"""Protects the user's files in an output directory. comparison.json has the checksums of the generated ones."""

import json
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from refl1d_ml.errors import InputError
from refl1d_ml.storage import write_atomically

SCRIPT_NAME, RECORD_NAME = "model.py", "comparison.json"


def prepare_output_directory(directory: Path, names: Iterable[str], overwrite: bool) -> None:
    """Create it. Raises InputError if one of the files `names` exists, and is not as this package wrote it."""
    directory.mkdir(parents=True, exist_ok=True)
    existing = [name for name in (*names, RECORD_NAME) if (directory / name).exists()]
    if (stored := _read_digests(directory, existing)) is not None:
        existing = [
            name for name in existing if name != RECORD_NAME and stored.get(name) != _compute_digest(directory / name)
        ]
    if existing and not overwrite:
        raise InputError(
            f"{directory / existing[0]} was edited, or written by something else. Choose another directory, or give "
            "overwrite=True."
        )


def write_record(directory: Path, record: dict[str, Any], names: Iterable[str]) -> None:
    """After the files `names` have been written."""
    digests = _read_digests(directory, []) or {}  # of the files that an earlier command has left
    digests |= {name: _compute_digest(directory / name) for name in names if (directory / name).exists()}
    with write_atomically(directory / RECORD_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(record | {"sha256": digests}, indent=1), encoding="utf-8")


def _read_digests(directory: Path, names: Iterable[str]) -> dict[str, Any] | None:
    """None without a record. An earlier release recorded only the script, so `names` then count as generated."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((directory / RECORD_NAME).read_bytes())
        if {"best", "models"} <= set(record):
            reports = {name: _compute_digest(directory / name) for name in names}
            return dict(record.get("sha256", reports | {SCRIPT_NAME: record.get("script_sha256")}))
    return None


def _compute_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()
