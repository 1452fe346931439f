#!/usr/bin/env python3
"""Compile kernels/src/cuda/*.cu to the PTX that is checked in under kernels/ptx/.

It also writes kernels/ptx/figures.tsv, so that a change shows what it does to each kernel's main loop and to the blocks
that fit a multiprocessor. With --check, change nothing: fail unless the checked-in files are what the sources give.
Either way, the PTX must assemble for every supported card with no spills.

Needs x86-64 Linux and pip, but no GPU or toolkit.
"""

import argparse
import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import sass
from ptx_tools import install, tidy

CRATE = Path(__file__).resolve().parent.parent / "kernels"
SOURCES = CRATE / "src" / "cuda"
PTX = CRATE / "ptx"

# The oldest CUDA 12 compiler, so that every CUDA 12 driver can read its output.
NVRTC = "nvidia-cuda-nvrtc-cu12==12.0.140"
OLDEST_PTXAS = "nvidia-cuda-nvcc-cu12==12.0.140"
NEWEST_PTXAS = "nvidia-cuda-nvcc==13.0.88"
NVDISASM = "nvidia-cuda-nvdisasm==13.2.86"
CARDS = [75, 80, 86, 89, 90, 120, 121]
FIGURES = "figures.tsv"


def targets(source: Path) -> list[int]:
    """Only kernels that take part in dependent launches differ on sm_90."""
    return [75, 80, 90] if "take_turn()" in source.read_text() else [75, 80]


def compile_source(libraries: Path, source: Path, target: int) -> str:
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))

    def strings(values: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(values))(*values)

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    # Headers are passed by name alone, so that no path reaches the output.
    headers = sorted(SOURCES.glob("*.cuh"))
    texts, names = strings([h.read_bytes() for h in headers]), strings([h.name.encode() for h in headers])
    program = ctypes.c_void_p()
    text, name = source.read_bytes(), source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name, len(headers), texts, names)
    options = [f"--gpu-architecture=compute_{target}", "--std=c++17", "--fmad=false", "-default-device"]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), strings([option.encode() for option in options]))
    if (log := fetch("ProgramLog").strip()) or failed:
        sys.exit(f"{source.name} for compute_{target}:\n{log}")
    return f"// Made from {source.name} by tools/build-kernels.py. Do not edit.\n" + tidy(fetch("PTX"))


def generate() -> dict[str, str]:
    """The contents of the PTX folder, by file name."""
    libraries = install(NVRTC) / "nvidia" / "cuda_nvrtc" / "lib"
    # Threads gain little with this NVRTC.
    with ProcessPoolExecutor() as pool:
        jobs = {
            f"{source.stem}.sm_{target}.ptx": pool.submit(compile_source, libraries, source, target)
            for source in sorted(SOURCES.glob("*.cu"))
            for target in targets(source)
        }
    files = {name: job.result() for name, job in jobs.items()}
    # Lets `cargo test` spot stale PTX without a compiler.
    sums = (f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(SOURCES.glob("*.cu*")))
    return files | {"sources.sha256": "".join(sums)}


def assemble(ptxas: Path, source: Path, card: int, nvdisasm: Path | None) -> list[sass.Figures]:
    """Assembles the file that this card would load. With `nvdisasm`, returns each kernel's figures."""
    path = PTX / f"{source.stem}.sm_{max(target for target in targets(source) if target <= card)}.ptx"
    with tempfile.NamedTemporaryFile() as cubin:
        flags = [f"-arch=sm_{card}", "-v", "-warn-spills", "-warn-lmem-usage", "-Werror", "-o", cubin.name]
        result = subprocess.run([ptxas, *flags, path], capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(f"{path.name} for sm_{card}, with {ptxas}:\n{result.stderr}")
        if not nvdisasm:
            return []
        code = subprocess.run([nvdisasm, "--print-code", cubin.name], capture_output=True, text=True, check=True)
    return sass.figures(card, path.read_text(), result.stderr, code.stdout)


def assemble_all() -> str:
    """The contents of the file of figures."""
    newest = install(NEWEST_PTXAS) / "nvidia" / "cu13" / "bin" / "ptxas"
    oldest = install(OLDEST_PTXAS) / "nvidia" / "cuda_nvcc" / "bin" / "ptxas"
    nvdisasm = install(NVDISASM) / "nvidia" / "cu13" / "bin" / "nvdisasm"
    jobs: list[tuple[Path, Path, int, Path | None]] = []
    for source in sorted(SOURCES.glob("*.cu")):
        jobs += [(newest, source, card, nvdisasm if card in sass.MULTIPROCESSORS else None) for card in CARDS]
        jobs += [(oldest, source, card, None) for card in (75, 80, 90)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = sorted(kernel for found in pool.map(lambda job: assemble(*job), jobs) for kernel in found)
    int8 = [kernel for kernel in kernels if kernel.kernel.startswith("int8_")]
    if impure := [kernel for kernel in int8 if kernel.loop_float or not kernel.loop_mma]:
        sys.exit(f"the main loop of an int8 GEMM was not found, or has float instructions: {impure}")
    return "".join("\t".join(map(str, row)) + "\n" for row in [sass.Figures._fields, *kernels])


def keep(files: dict[str, str], checking: bool) -> None:
    stale = [name for name, text in files.items() if not (PTX / name).exists() or (PTX / name).read_text() != text]
    if checking and stale:
        sys.exit(f"stale: {', '.join(stale)}; run tools/build-kernels.py")
    for name in stale:
        (PTX / name).write_text(files[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    checking = parser.parse_args().check
    files = generate()
    for path in PTX.iterdir():
        if path.name not in [*files, FIGURES]:
            sys.exit(f"no source gives {path}; delete it")
    keep(files, checking)
    keep({FIGURES: assemble_all()}, checking)


if __name__ == "__main__":
    main()
