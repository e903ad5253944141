from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of other people's real data, which is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture(autouse=True)
def block_web_requests(monkeypatch):
    """orsopy asks a web service for densities by default. No `except Exception` can hide this failure."""
    monkeypatch.setattr("urllib.request.urlopen", lambda url, *args, **kwargs: pytest.fail(f"A request to {url}"))


@pytest.fixture(autouse=True)
def registry_home(tmp_path, monkeypatch):
    """An empty registry for each test and for the commands that it starts."""
    home = tmp_path / "registry"
    monkeypatch.setenv("REFL1D_ML_HOME", str(home))
    return home
