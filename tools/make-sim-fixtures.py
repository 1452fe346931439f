#!/usr/bin/env python3
"""Compile the PTX that pins the simulator's mma and ldmatrix layouts, with CuTe and with Triton.

One author can make the same mistake in a kernel and in the interpreter; these kernels' layouts are
other people's. Needs x86-64 Linux, pip and g++, but no GPU.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ptx_tools import install, tidy

FIXTURES = Path(__file__).resolve().parent / "cuda-sim" / "tests" / "fixtures"
CUTE = [
    "nvidia-cutlass==4.2.0.0",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
]
TRITON = "triton==3.6.0"

sys.path.insert(0, str(install(TRITON)))
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> None:
    """C[64 x 64] = A[64 x 128] B[128 x 64], by four warps through three stages of cp.async."""
    outer, inner = tl.arange(0, 64), tl.arange(0, 32)
    sums = tl.zeros((64, 64), tl.float32)
    for first in range(0, 128, 32):
        left = tl.load(a + outer[:, None] * 128 + first + inner[None, :])
        right = tl.load(b + (first + inner[:, None]) * 64 + outer[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(c + outer[:, None] * 64 + outer[None, :], sums)


def from_triton() -> str:
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = triton.compiler.ASTSource(matmul, {"a": "*fp16", "b": "*fp16", "c": "*fp32"}, attrs=aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4, "num_stages": 3, "ptx_version": 80})
    return f"// Made by {TRITON}; needs {kernel.metadata.shared} bytes of shared memory.\n" + tidy(kernel.asm["ptx"])


def from_cute() -> str:
    wheels = install(*CUTE)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "cute.ptx"
        flags = ["-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-ptx", "-arch=compute_80"]
        include = f"-I{wheels / 'cutlass_library' / 'source' / 'include'}"
        nvcc = wheels / "nvidia" / "cu13" / "bin" / "nvcc"
        subprocess.run([nvcc, *flags, include, "-o", output, "cute.cu"], cwd=FIXTURES, check=True)
        # Nothing in it is newer than this, and so any CUDA 12 driver can run the test too.
        text = tidy(output.read_text()).replace(".version 9.0", ".version 8.0")
    return f"// Made from cute.cu with {CUTE[0]} (BSD-3-Clause, NVIDIA).\n{text}"


if __name__ == "__main__":
    (FIXTURES / "cute.ptx").write_text(from_cute())
    (FIXTURES / "triton.ptx").write_text(from_triton())
