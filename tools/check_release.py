#!/usr/bin/env python3
"""Installs m3 in each way that users do, outside the checkout, and checks that all of them make the same song.

The archive, the wheel and the pack take a minute. The other ways compile, and share what they can through CARGO_TARGET_DIR.
"""

import argparse
import os
import re
import shutil
import sys
import tarfile
import tempfile
import venv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from release import CRATE, EXE, GLIBC, PACK, PROGRAMS, ROOT, Workspace, output, run

SONG = (
    "--demo --backend cpu --caption caption --instrumental --seed 7 --duration 2 --sample-format f32 --out seeded.wav"
)
SAME_SONG_IN_PYTHON = """
import sys, m3
assert m3.__file__.startswith(sys.prefix), m3.__file__
audio = m3.Model(demo=True, backend="cpu").generate("caption", instrumental=True, seed=7, duration=2)[0].audio
assert audio.dtype == "float32" and audio.shape[1] == 2 and 0 < abs(audio).max() < 2, audio
audio.tofile("module.f32")
"""
SAME_SONG_IN_COMFY = """
import pathlib, sys, types
tests, pack = map(pathlib.Path, sys.argv[1:])
sys.path.append(str(tests))
from comfy_stand_in import Comfy
comfy = Comfy(types.SimpleNamespace(setitem=dict.__setitem__), pack.parents[1], pack)
(model,) = comfy.run("M3LoadModel", model="(demo)", backend="cpu")
_, (take,) = comfy.run("M3Song", model=model, caption="caption", seed=7, duration=2)
assert pack in pathlib.Path(sys.modules["m3"].__file__).parents, sys.modules["m3"]
take.audio.tofile("nodes.f32")
"""


def ensure(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(f"error: {problem}")


@dataclass
class Installer:
    """Each way installs into `folder`, and returns the samples of the seeded song."""

    workspace: Workspace
    dist: Path
    folder: Path

    def archive(self) -> bytes:
        shutil.unpack_archive(self.file(f"m3-*-{self.workspace.host}.*"), self.folder / "unpacked")
        [programs] = (self.folder / "unpacked").iterdir()
        if sys.platform == "linux":
            for program in PROGRAMS:
                needed = re.findall(r"GLIBC_2\.(\d+)", output("objdump", "--private-headers", programs / program))
                newest = max(map(int, needed))
                ensure(newest <= int(GLIBC.removeprefix("2.")), f"{program} needs glibc 2.{newest}")
        return try_out(self.workspace, programs, self.folder)

    def wheel(self) -> bytes:
        return self.pip(self.file("*.whl"))

    def comfy(self) -> bytes:
        """In the tests' stand-in for ComfyUI, and a Python that has only the pack's requirements."""
        shutil.unpack_archive(self.file(f"{PACK}-*-{self.workspace.host}.zip"), self.folder / "custom_nodes")
        pack = self.folder / "custom_nodes" / PACK
        python = self.python_with("--requirement", pack / "requirements.txt")
        output(python, "-I", "-c", SAME_SONG_IN_COMFY, ROOT / "python/tests", pack, cwd=self.folder)
        song = (self.folder / "nodes.f32").read_bytes()
        ensure(any(song), "the nodes' song is silent")
        return song

    def cargo_git(self) -> bytes:
        self.forget_our_crates()
        return self.cargo("--git", ROOT.as_uri(), "--rev", self.workspace.commit)

    def crates(self) -> bytes:
        self.forget_our_crates()
        patches = []
        for name in self.workspace.published:
            with tarfile.open(self.file(f"{name}-{self.workspace.version}.crate")) as crate:
                crate.extractall(self.folder, filter="data")
            if name != CRATE:
                source = self.folder / f"{name}-{self.workspace.version}"
                patches.append(f"--config=patch.crates-io.{name}.path='{source}'")
        top = self.folder / f"{CRATE}-{self.workspace.version}"
        # Points the lock file at the unpacked crates, which stand in for the registry's, and keeps all else in it.
        run("cargo", "update", "--workspace", *patches, cwd=top)
        return self.cargo("--path", top, *patches)

    def pip_git(self) -> bytes:
        self.forget_our_crates()
        return self.pip(f"git+{ROOT.as_uri()}@{self.workspace.commit}#subdirectory=python")

    def sdist(self) -> bytes:
        self.forget_our_crates()
        return self.pip(self.file("m3_*.tar.gz"))

    def file(self, pattern: str) -> Path:
        found = list(self.dist.glob(pattern))
        ensure(len(found) == 1, f"{self.dist} has {len(found)} files like {pattern}; run tools/release.py --sources")
        return found[0]

    def forget_our_crates(self) -> None:
        """Cargo goes by dates, and would take another way's build for that of files unpacked with old ones."""
        run("cargo", "clean", "--quiet", "--release", *(f"--package={name}" for name in self.workspace.members))

    def cargo(self, *source: str | Path) -> bytes:
        run("cargo", "install", "--locked", "--root", self.folder, *source, cwd=self.folder)
        return try_out(self.workspace, self.folder / "bin", self.folder)

    def pip(self, source: str | Path) -> bytes:
        return try_out(self.workspace, self.python_with(source).parent, self.folder)

    def python_with(self, *wanted: str | Path) -> Path:
        venv.create(self.folder / "venv", with_pip=True)
        python = self.folder / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / f"python{EXE}"
        # pip would keep a wheel that it built from git, and not build it the next time.
        run(python, "-m", "pip", "install", "--no-cache-dir", *wanted, cwd=self.folder)
        return python


WAYS: dict[str, Callable[[Installer], bytes]] = {
    "archive": Installer.archive,
    "wheel": Installer.wheel,
    "comfy": Installer.comfy,
    "cargo-git": Installer.cargo_git,
    "crates": Installer.crates,
    "pip-git": Installer.pip_git,
    "sdist": Installer.sdist,
}


def samples(wav: Path) -> bytes:
    """The data chunk of a WAV file. Python's `wave` does not read floats."""
    chunks = wav.read_bytes()[12:]
    while chunks:
        size = int.from_bytes(chunks[4:8], "little")
        if chunks.startswith(b"data"):
            return chunks[8 : 8 + size]
        chunks = chunks[8 + size + size % 2 :]
    sys.exit(f"error: {wav} has no samples")


def try_out(workspace: Workspace, programs: Path, folder: Path) -> bytes:
    """Returns the samples of the seeded song."""
    for program in PROGRAMS:
        said = output(programs / (program + EXE), "--version", cwd=folder)
        expected = f"{program} {workspace.version} ({workspace.commit[:7]})"
        ensure(said == expected, f"--version says {said!r}, and not {expected!r}")

    run(programs / f"m3-run{EXE}", "--demo", cwd=folder)
    ensure(any(samples(folder / "song.wav")), "m3-run --demo made silence")
    run(programs / f"m3-run{EXE}", "--quiet", *SONG.split(), cwd=folder)
    song = samples(folder / "seeded.wav")
    ensure(any(song), "the seeded song is silent")

    if (python := programs / f"python{EXE}").exists():
        output(python, "-I", "-c", SAME_SONG_IN_PYTHON, cwd=folder)
        ensure((folder / "module.f32").read_bytes() == song, "the module's samples are not those of its m3-run")
    return song


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dist", type=Path, default=ROOT / "dist", help="what tools/release.py built (default: dist)")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS), help="the first sets the samples")
    arguments = parser.parse_args()

    workspace = Workspace()
    first = b""
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        os.environ.setdefault("CARGO_TARGET_DIR", str(scratch / "target"))
        for way in arguments.ways:
            folder = scratch / way
            folder.mkdir()
            os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
            song = WAYS[way](Installer(workspace, arguments.dist.resolve(), folder))
            first = first or song
            ensure(song == first, f"{way} makes other samples than {arguments.ways[0]}")
            print(f"== {way}: passed at {workspace.commit[:7]}", flush=True)


if __name__ == "__main__":
    main()
