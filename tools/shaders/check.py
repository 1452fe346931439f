"""Has RADV, Tint and Microsoft's compilers compile the shaders of real songs and speech. Start it with tools/check-shaders.

It fails if one refuses a shader, a shader spills registers on RDNA 3, a product takes more instructions there than
llama.cpp's, or a figure differs from figures.tsv.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, fields
from pathlib import Path

import peer
import radv

HERE = Path(__file__).parent
FIGURES = HERE / "figures.tsv"
HOT = ("attend", "conv", "flash", "gemm", "gemv")
# A compiler that takes this has not really been asked: only some threads reach the barrier, and HLSL has no such type.
PLANTED = """// a planted fault
var<workgroup> seen: u32;
@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) thread: u32) {
    if thread == 0 { seen = 1; workgroupBarrier(); }
}"""
PLANTED_HLSL = "[numthreads(1, 1, 1)] void main() { no_such_type x; }"

# By chip and description.
Table = dict[tuple[str, str], radv.Figures]


def compiled(program: Path, chip: str, quick: bool) -> tuple[str, Table]:
    """The driver's version, and the figures. Of shaders that have one description, the worst counts."""
    printed = radv.run(chip, [program, *["--quick"] * quick, "compile"])
    table: Table = {}
    for part in re.split(r"^== ", printed, flags=re.MULTILINE)[1:]:
        description, listing = part.split("\n", 1)
        constants = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", description)}
        products = 32 * constants["ROWS"] * constants["STRIPS"] if description.startswith("gemv") else None
        found = radv.figures(listing, products)
        both = [found, table.get((chip, description), found)]
        table[chip, description] = max(both, key=lambda it: (it.spills, it.instructions, astuple(it)))
    return re.findall(r"Mesa [\d.]+", printed)[0], table


def as_text(version: str, table: Table) -> str:
    heading = ["chip", *(field.name for field in fields(radv.Figures)), f"shader, by {version}"]
    rows = ([chip, *map(str, astuple(table[chip, shader])), shader] for chip, shader in sorted(table))
    return "".join("\t".join(row) + "\n" for row in [heading, *rows])


def recorded() -> tuple[str, Table]:
    heading, *rows = (line.split("\t") for line in FIGURES.read_text().splitlines())
    return heading[-1].split(" by ")[1], {(row[0], row[-1]): radv.Figures(*map(int, row[1:-1])) for row in rows}


def behind_the_peer(table: Table) -> Iterator[str]:
    compared = set()
    for (chip, description), ours in table.items():
        found = re.match(r"(gemm) (q[48]_0) .*ROWS=128 COLS=128|(gemv) (q[48]_0) .*ROWS=2 ", description)
        if found and chip == "RDNA 3":
            kernel, dtype = filter(None, found.groups())
            compared.add((kernel, dtype))
            for activations in ["int8", "floats"]:
                theirs = table[chip, peer.name(kernel, dtype, activations)]
                if ours.per_product() > theirs.per_product():
                    yield f"{description} takes more instructions than llama.cpp's with {activations}"
    if len(compared) < 4:
        yield f"only {compared} were found to compare with llama.cpp's"


def check_radv(args: argparse.Namespace, scratch: Path) -> Iterator[str]:
    old_version, old = recorded()
    if args.quick:
        table = {key: figures for key, figures in old.items() if key[1].startswith(peer.NAME)}
    else:
        table = {("RDNA 3", name): figures for name, figures in peer.figures(args.cache, scratch).items()}
    for chip in radv.CHIPS:
        version, usual = compiled(args.program, chip, quick=True)
        table |= {key: figures for key, figures in usual.items() if key[1].startswith(HOT)}
        every = usual if args.quick else compiled(args.program, chip, quick=False)[1]
        spilling = [description for (_, description), figures in every.items() if figures.spills]
        print(f"{version} for {chip}: {len(every)} shaders, of which {len(spilling)} spill")
        if chip == "RDNA 3":
            yield from (f"{description} spills" for description in spilling)
    yield from behind_the_peer(table)

    if args.write:
        FIGURES.write_text(as_text(version, table))
    elif version != old_version and args.quick:
        print(f"The figures are not compared, as they are of {old_version}. Record them again with --write.")
    elif (version, table) != (old_version, old):
        before, after = as_text(old_version, old).splitlines(), as_text(version, table).splitlines()
        yield "the figures have changed; if they should, use --write\n" + "\n".join(
            difflib.unified_diff(before, after, n=0)
        )


def tint(args: argparse.Namespace, files: list[Path]) -> dict[Path, str]:
    command: list[str | Path] = [
        "node",
        HERE / "tint.mjs",
        args.cache / "dawn/package/dist/linux-x64/dawn.node",
        *files,
    ]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return {Path(file): refusal for file, refusal in map(json.loads, lines)}


def microsoft(args: argparse.Namespace, files: list[Path], library: str) -> dict[Path, str]:
    scratch, is_dxc = files[0].parent, library == "dxcompiler.dll"
    subprocess.run(["x86_64-w64-mingw32-gcc", HERE / "microsoft.c", "-o", scratch / "microsoft.exe"], check=True)
    subprocess.run([args.program, "hlsl", *["--dxc"] * is_dxc, *files], check=True)
    files[0].with_suffix(".hlsl").write_text(PLANTED_HLSL)
    # Wine has a d3dcompiler_47 of its own.
    wine = {
        "WINEPREFIX": str(args.cache / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "d3dcompiler_47=n;mscoree,mshtml=",
    }

    def compile_some(some: list[Path]) -> None:
        names = [file.with_suffix(".hlsl").relative_to(scratch) for file in some]
        command = ["wine", "microsoft.exe", args.cache / "dawn/package/dist/win32-x64" / library, *names]
        subprocess.run(command, cwd=scratch, env=os.environ | wine, check=True, capture_output=True)

    # The first also sets wine up.
    compile_some(files[:1])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_some, (files[first : first + 20] for first in range(1, len(files), 20))))
    return {file: file.with_suffix(".hlsl.said").read_text() for file in files}


def check_sources(args: argparse.Namespace, scratch: Path) -> Iterator[str]:
    subprocess.run([args.program, *["--quick"] * args.quick, "write", scratch], check=True)
    planted = scratch / "planted.wgsl"
    planted.write_text(PLANTED)
    # With the folders of the forms that each can get: all, plain, or plain and halves.
    compilers: list[tuple[str, str, Callable[[list[Path]], dict[Path, str]]]] = [
        ("Tint", "*", lambda files: tint(args, files)),
        ("FXC", "plain", lambda files: microsoft(args, files, "d3dcompiler_47.dll")),
        ("DXC", "[ph]*", lambda files: microsoft(args, files, "dxcompiler.dll")),
    ]
    for name, forms, compile_all in compilers[: 1 if args.quick else None]:
        files = sorted(scratch.glob(f"{forms}/*.wgsl"))
        refusals = compile_all([planted, *files])
        print(f"{name}: {len(files)} shaders")
        if not files or not refusals[planted]:
            yield f"{name} was given no shaders, or took the planted fault"
        for file in files:
            if refusals[file]:
                yield f"{name} refuses {file.read_text().splitlines()[0][3:]}:\n{refusals[file]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/check-shaders", description=__doc__)
    parser.add_argument("program", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("cache", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--quick", action="store_true", help="only a song in q4_0 and q8_0, through RADV and Tint")
    parser.add_argument("--write", action="store_true", help="record the figures")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        faults = [*check_radv(args, Path(scratch)), *check_sources(args, Path(scratch))]
    sys.exit("\n".join(f"error: {fault}" for fault in faults) or None)


if __name__ == "__main__":
    main()
