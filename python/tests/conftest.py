"""The tests need `import m3` to work, and `m3-run` on the PATH. `tools/check-python` sees to both."""

import subprocess

import pytest

import m3


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # Hides this machine's adapters, so that `auto` does the same everywhere.
    monkeypatch.setenv("WGPU_BACKEND", "noop")


@pytest.fixture(scope="session")
def model():
    with m3.Model(demo=True, backend="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def speaker():
    with m3.Speaker(demo=True, backend="cpu") as speaker:
        yield speaker


@pytest.fixture
def m3_run():
    return lambda words, *more: subprocess.run(
        ["m3-run", *words.split(), *more, "--demo", "--backend", "cpu"], check=True, capture_output=True
    )
