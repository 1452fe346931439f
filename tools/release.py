#!/usr/bin/env python3
"""Builds this system's archive, wheel and pack for ComfyUI from the current commit.

It needs Rust, and a Python with the packages in tools/release-requirements.txt.
docs/dev/contributing.md has the whole procedure.
"""

import argparse
import io
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CRATE = "m3-music"
PACK = "ComfyUI-m3"
PROGRAMS = ["m3-convert", "m3-run"]
EXE = ".exe" if sys.platform == "win32" else ""
# The oldest that Rust supports.
GLIBC = "2.17"
MACOS = "11.0"
MOST_BYTES_IN_A_CRATE = 10_000_000


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    print("==", shlex.join(map(str, command)), flush=True)
    subprocess.run(command, cwd=cwd, check=True)


def output(*command: str | Path, cwd: Path = ROOT) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout.strip()


class Workspace:
    """The checkout, as Cargo and git describe it."""

    def __init__(self) -> None:
        self.host = output("rustc", "--print", "host-tuple")
        self.commit = output("git", "rev-parse", "HEAD")
        metadata = json.loads(output("cargo", "metadata", "--locked", "--format-version=1"))
        self.target = Path(metadata["target_directory"])
        self.packages: list[dict[str, Any]] = metadata["packages"]
        members = [package for package in self.packages if package["id"] in metadata["workspace_members"]]
        self.members: list[str] = [package["name"] for package in members]
        self.published: list[str] = [package["name"] for package in members if package["publish"] != []]
        self.version: str = members[self.members.index(CRATE)]["version"]


def build_for_old_systems(workspace: Workspace) -> None:
    """Sets up Cargo through the environment, so that maturin finds compiled what the programs' build has compiled."""
    triple = workspace.host.replace("-", "_")
    if sys.platform == "linux":
        # Zig links against any glibc. `maturin --zig` and `cargo zigbuild` each write a script like this one, but
        # under different names, and another linker makes Cargo compile everything again.
        compiler = workspace.target / f"zig-cc-{GLIBC}"
        compiler.parent.mkdir(parents=True, exist_ok=True)
        system = workspace.host.replace("-unknown", "")
        compiler.write_text(f'#!/bin/sh\nexec cargo-zigbuild zig cc -- -target {system}.{GLIBC} "$@"\n')
        compiler.chmod(0o755)
        os.environ[f"CC_{triple}"] = os.environ[f"CARGO_TARGET_{triple.upper()}_LINKER"] = str(compiler)
        os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
    elif sys.platform == "darwin":
        os.environ["MACOSX_DEPLOYMENT_TARGET"] = MACOS
    else:
        # A new Windows lacks Visual C++'s runtime library.
        os.environ[f"CARGO_TARGET_{triple.upper()}_RUSTFLAGS"] = "-C target-feature=+crt-static"


def third_party_licences(workspace: Workspace) -> str:
    """The notices of the crates that are linked in, which their licences ask us to pass on."""
    tree = output(
        *("cargo", "tree", "--locked", "--package=m3-python", "--edges=normal,no-proc-macro"),
        *("--prefix=none", "--color=never"),
    )
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates = []
    users: dict[str, list[str]] = {}
    for package in workspace.packages:
        name, version = package["name"], package["version"]
        if name in workspace.members or (name, f"v{version}") not in linked:
            continue
        crates.append(f"{name} {version}: {package['license'] or 'see below'}, {package['repository'] or 'crates.io'}")
        for file in sorted(Path(package["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.upper().startswith(("LICEN", "COPYING", "COPYRIGHT", "NOTICE")):
                users.setdefault(file.read_text("utf-8", "replace").strip(), []).append(name)
    texts = [f"{'=' * 80}\n{', '.join(names)}\n\n{text}\n" for text, names in users.items()]
    return "\n".join(
        ["m3 contains these crates, unchanged. Each has its source at the address given.\n", *crates, *texts]
    )


def archive(workspace: Workspace, notices: str, out: Path) -> None:
    # Naming the extension too gives every dependency the features that it has in the wheel.
    run("cargo", "build", "--locked", "--release", "--target", workspace.host, "-p", CRATE, "-p", "m3-python", "--bins")
    name = f"m3-{workspace.version}-{workspace.host}"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        shutil.copytree(ROOT / "docs", folder / "docs")
        for program in PROGRAMS:
            shutil.copy(workspace.target / workspace.host / "release" / (program + EXE), folder)
        for file in ["README.md", "LICENSE-APACHE", "LICENSE-MIT"]:
            shutil.copy(ROOT / file, folder)
        (folder / "LICENSE-THIRD-PARTY").write_text(notices, "utf-8")
        shutil.make_archive(str(out / name), "zip" if sys.platform == "win32" else "gztar", scratch, name)


def wheel(workspace: Workspace, notices: str, out: Path) -> None:
    # maturin refuses a wheel that needs more than its tag promises.
    tag = ["--compatibility", f"manylinux_{GLIBC.replace('.', '_')}", "--auditwheel", "check"]
    file = ROOT / "python/LICENSE-THIRD-PARTY"
    file.write_text(notices, "utf-8")
    try:
        options = ["--release", "--target", workspace.host, *(tag if sys.platform == "linux" else [])]
        run("maturin", "build", *options, "--out", out, cwd=ROOT / "python")
    finally:
        file.unlink()


def comfy_pack(workspace: Workspace, out: Path) -> None:
    """The wheel's pack, with the whole wheel in the folder where the pack looks for this system's m3."""
    [built] = out.glob("*.whl")
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(built) as contents:
        pack = Path(scratch, PACK)
        system = sysconfig.get_platform() if sys.platform == "win32" else f"{sys.platform}-{platform.machine().lower()}"
        carried = pack / "lib" / system
        contents.extractall(carried)
        shutil.copytree(carried / "m3/comfy/pack", pack, dirs_exist_ok=True)
        shutil.copytree(ROOT / "docs", pack / "docs")
        (pack / "README.md").write_text("m3's nodes for ComfyUI. See [their manual](docs/comfyui.md).\n")
        for file in carried.glob("*.dist-info/licenses/*"):
            shutil.copy(file, pack)
        shutil.make_archive(str(out / f"{PACK}-{workspace.version}-{workspace.host}"), "zip", scratch, PACK)


def crates(workspace: Workspace, out: Path) -> None:
    # tools/check_release.py builds them, with the profile that users get.
    run("cargo", "package", "--locked", "--no-verify", *(f"--package={name}" for name in workspace.published))
    for name in workspace.published:
        crate = Path(shutil.copy(workspace.target / "package" / f"{name}-{workspace.version}.crate", out))
        if crate.stat().st_size > MOST_BYTES_IN_A_CRATE:
            sys.exit(f"error: {crate.name} is over crates.io's limit of 10 MB")


def sdist(workspace: Workspace, out: Path) -> None:
    """maturin's, with the note of the commit that `cargo package` would leave for our build script."""
    with tempfile.TemporaryDirectory() as scratch:
        run("maturin", "sdist", "--out", scratch, cwd=ROOT / "python")
        [made] = Path(scratch).iterdir()
        with tarfile.open(made) as old, tarfile.open(out / made.name, "w:gz") as new:
            for member in old:
                new.addfile(member, old.extractfile(member))
            note = json.dumps({"git": {"sha1": workspace.commit}}).encode()
            member = tarfile.TarInfo(made.name.removesuffix(".tar.gz") + "/.cargo_vcs_info.json")
            member.size, member.mtime = len(note), old.getmembers()[0].mtime
            new.addfile(member, io.BytesIO(note))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="an empty or new folder (default: dist)")
    parser.add_argument("--sources", action="store_true", help="also pack the crates and Python's source distribution")
    parser.add_argument(
        "--tag", help="fail unless this tag, such as v1.2.3, is that of the version; empty for no check"
    )
    arguments = parser.parse_args()

    workspace = Workspace()
    out = arguments.out.resolve()
    if changes := output("git", "status", "--porcelain"):
        sys.exit(f"error: a release is named after its commit, so commit or remove these first:\n{changes}")
    if arguments.tag and arguments.tag != f"v{workspace.version}":
        sys.exit(f"error: the tag is {arguments.tag}, but Cargo.toml has version {workspace.version}")
    if out.exists() and any(out.iterdir()):
        sys.exit(f"error: {out} is not empty")
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    if not all(map(shutil.which, ["maturin", "cargo-zigbuild"] if sys.platform == "linux" else ["maturin"])):
        sys.exit("error: first run `pip install -r tools/release-requirements.txt`")

    out.mkdir(parents=True, exist_ok=True)
    if arguments.sources:
        crates(workspace, out)
        sdist(workspace, out)
    build_for_old_systems(workspace)
    notices = third_party_licences(workspace)
    archive(workspace, notices, out)
    wheel(workspace, notices, out)
    comfy_pack(workspace, out)
    for file in sorted(out.iterdir()):
        print(f"{file.stat().st_size / 1e6:6.1f} MB  {file}")


if __name__ == "__main__":
    main()
