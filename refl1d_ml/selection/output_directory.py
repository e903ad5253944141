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
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((directory / RECORD_NAME).read_bytes())
        if {"best", "models"} <= set(record):
            digests = {name: _compute_digest(directory / name) for name in existing if name != RECORD_NAME}
            # An earlier release recorded only the script's checksum.
            stored = record.get("sha256", digests | {SCRIPT_NAME: record.get("script_sha256")})
            existing = [name for name, digest in digests.items() if stored.get(name) != digest]
    if existing and not overwrite:
        raise InputError(
            f"{directory / existing[0]} was edited, or written by something else. Choose another directory, or give "
            "overwrite=True."
        )


def write_record(directory: Path, record: dict[str, Any], names: Iterable[str]) -> None:
    """After the files `names` have been written."""
    digests = {name: _compute_digest(directory / name) for name in names if (directory / name).exists()}
    with write_atomically(directory / RECORD_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(record | {"sha256": digests}, indent=1), encoding="utf-8")


def _compute_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()
