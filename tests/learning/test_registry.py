"""The registry, through the `models` command where it has one."""

import hashlib
import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnx_weights import build_scaling_weights

from refl1d_ml.cli.main import main
from refl1d_ml.errors import InputError
from refl1d_ml.learning import archive, registry, runtime
from refl1d_ml.learning.cards import Card, clean_name

CARD = Card("scale", "test", "one to one", ranges={"x": [0, 1]})


def get_registered_factor():
    return runtime.find("test", "one to one").run(np.ones(1))[0].item()


def write_archive(path, weights, **changes):
    card = json.loads(replace(CARD, checksum=hashlib.sha256(weights).hexdigest()).to_json()) | changes
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("card.json", json.dumps(card))
        file.writestr("weights.onnx", weights)
    return str(path)


def test_find_returns_newest_compatible_network():
    assert runtime.find("test") is None
    registry.register(replace(CARD, created="2020"), build_scaling_weights(2))
    registry.register(replace(CARD, name="newer", ranges={"x": (0, 5)}), build_scaling_weights(3))
    assert get_registered_factor() == 3
    assert runtime.find("test", is_compatible=lambda card: card.ranges["x"] == [0, 1]).card.name == "scale"
    assert runtime.find("test", "another structure") is None
    assert runtime.find("test").session is runtime.find("test").session


def test_export_and_import_copy_network_between_registries(tmp_path, monkeypatch, capsys):
    registry.register(CARD, build_scaling_weights(4))
    file = str(tmp_path / "scale.zip")
    assert main(["models", "export", "scale", file]) == 0
    assert main(["models", "export", "scale", file]) == 1
    monkeypatch.setenv("REFL1D_ML_HOME", str(tmp_path / "other"))
    assert main(["models", "import", file]) == 0
    assert main(["models", "import", file]) == 1
    assert main(["models", "import", file, "--force"]) == 0
    assert get_registered_factor() == 4
    capsys.readouterr()
    assert main(["models", "show", "scale"]) == 0
    assert json.loads(capsys.readouterr().out)["ranges"] == {"x": [0, 1]}
    assert main(["models", "remove", "scale"]) == 0
    assert main(["models", "remove", "scale"]) == 1
    assert not list((tmp_path / "other").glob("scale*"))


def test_list_command_imports_no_heavy_modules():
    registry.register(CARD, build_scaling_weights(2))
    script = "import sys; from refl1d_ml.cli.main import main; main(['models', 'list']); print(*sys.modules)"
    tokens = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "scale" in tokens
    assert not {"numpy", "onnxruntime", "filelock"} & set(tokens)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\x00", b'{"format": 1}', b'{"format": 99}', None])
def test_corrupt_entry_is_logged_and_skipped(content, registry_home, caplog):
    registry.register(replace(CARD, created="2020"), build_scaling_weights(5))
    corrupt_entry = registry.register(replace(CARD, name="broken"), build_scaling_weights(6))
    if content is None:
        corrupt_entry.weights_path.write_bytes(build_scaling_weights(7))
    else:
        (registry_home / "broken.json").write_bytes(content)
    assert get_registered_factor() == 5
    assert "broken.json" in caplog.text
    assert main(["models", "remove", "broken"]) == 0
    assert not list(registry_home.glob("broken*"))


def test_unwritable_registry_only_prevents_writing(registry_home):
    registry_home.write_text("a file, not a directory")
    assert runtime.find("test") is None
    with pytest.raises(InputError, match="REFL1D_ML_HOME"):
        registry.check_writable()


@pytest.mark.parametrize("successful_write_count", [0, 1])
def test_full_disk_preserves_previous_entry(successful_write_count, monkeypatch, registry_home):
    registry.register(CARD, build_scaling_weights(8))
    writes = iter(range(2))

    def fsync(_):
        if next(writes) == successful_write_count:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match="No space"):
        registry.register(CARD, build_scaling_weights(9))
    assert get_registered_factor() == 8
    assert not list(registry_home.glob(".*.partial"))


def test_concurrent_writers_leave_one_complete_entry(registry_home):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda factor: registry.register(CARD, build_scaling_weights(factor)), range(10, 18)))
    assert get_registered_factor() in range(10, 18)
    assert len(list(registry_home.glob("scale*"))) == 2


@pytest.mark.parametrize(
    ("weights", "changes", "reason"),
    [
        (build_scaling_weights(1), {"name": "../outside"}, "name must have"),
        (build_scaling_weights(1), {"checksum": "0" * 64}, "checksum"),
        (build_scaling_weights(1), {"ranges": 3}, "ranges"),
        (build_scaling_weights(1, domain="example"), {}, "custom operator"),
        (build_scaling_weights(1, external="other.bin"), {}, "external file"),
        (b"not onnx", {}, "not valid ONNX"),
        (bytes(5000), {}, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_archive_is_rejected(weights, changes, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(archive, "MAX_WEIGHTS_BYTES", 4000)
    assert main(["models", "import", write_archive(tmp_path / "bad.zip", weights, **changes)]) == 1
    assert reason in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.zip"]


def test_session_rejects_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.bin").write_bytes(np.float32(2).tobytes())
    with pytest.raises(InputError, match="cannot load"):
        runtime.Session(build_scaling_weights(1, external="other.bin"))


@pytest.mark.parametrize(("text", "name"), [("My Film (2)", "my-film-2"), ("../x", "x"), ("膜", "network")])
def test_clean_name_gives_valid_name(text, name):
    assert Card(clean_name(text), "test", "").name == name
