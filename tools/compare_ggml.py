#!/usr/bin/env python3
"""Compare our quantizers with ggml's `ggml_quantize_chunk` on trained weights: error, speed on one core, decoding.

Build ggml's `ggml-base` as a shared library, and ours with `cargo build --release -p m3-quant --example quantize`.
Set M3_ISA=avx2 to time ours without AVX-512. Exits with 1 if a target is missed.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from check_gguf import read_safetensors

ROW = 1536

# Type: ggml's number and name for it, our largest RMSE over ggml's, and our least speed over ggml's.
# Speed for q4_0 and q5_0 is set against ggml's searching variant, which it runs when given importance weights.
TYPES = {
    "q8_0": (8, "q8_0", 1.0, 2.0),
    "q6_k": (14, "q6_K", 1.0, 4.0),
    "q5_k": (13, "q5_K", 1.0, 8.0),
    "q5_0": (6, "q5_0", 0.955, 1.0),
    "q4_k": (12, "q4_K", 1.0, 8.0),
    "q4_0": (2, "q4_0", 0.955, 6.0),
}


def pointer(array: np.ndarray | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


class Ggml:
    def __init__(self, library: Path) -> None:
        self.library = ctypes.CDLL(str(library))

    def quantize(
        self, name: str, values: np.ndarray, importance: np.ndarray | None, runs: int = 3
    ) -> tuple[np.ndarray, float]:
        """The decoded values, and the best time of some runs."""
        blocks = np.ones(2 * values.size, np.uint8)
        sizes = [ctypes.c_int64(size) for size in (0, *values.shape)]
        arguments = [TYPES[name][0], pointer(values), pointer(blocks), *sizes, pointer(importance)]
        times: list[float] = []
        for _ in range(runs):
            start = time.perf_counter()
            self.library.ggml_quantize_chunk(*arguments)
            times.append(time.perf_counter() - start)
        return self.decode(name, blocks, values.size), min(times)

    def decode(self, name: str, blocks: np.ndarray, count: int) -> np.ndarray:
        decoded = np.empty(count, np.float32)
        self.library[f"dequantize_row_{TYPES[name][1]}"](pointer(blocks), pointer(decoded), ctypes.c_int64(count))
        return decoded


def ours(program: Path, name: str, folder: Path, weighted: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """The blocks, the decoded values and the time."""
    files = [folder / file for file in ["values", "blocks", "decoded"] + ["importance"] * weighted]
    seconds = float(subprocess.check_output([program, name, *files]))
    return np.fromfile(files[1], np.uint8), np.fromfile(files[2], np.float32), seconds


def rmse(values: np.ndarray, decoded: np.ndarray, importance: np.ndarray | float = 1.0) -> float:
    return float(np.sqrt(np.mean(importance * np.square(values - decoded.reshape(values.shape)), dtype=np.float64)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libggml-base.so")
    parser.add_argument("weights", type=Path, help="a safetensors file of a trained transformer")
    parser.add_argument("--ours", type=Path, default=Path("target/release/examples/quantize"))
    parser.add_argument("--every", type=int, default=8, help="take one row in so many, from every layer's matrices")
    args = parser.parse_args()

    tensors = read_safetensors(args.weights)
    matrices = [tensor for name, tensor in tensors.items() if tensor.ndim == 2 and "layers" in name]
    values = np.concatenate([matrix.reshape(-1, ROW)[:: args.every] for matrix in matrices])
    importance = np.random.default_rng(0).lognormal(size=ROW).astype(np.float32)
    ggml, missed = Ggml(args.library), []
    print(f"{values.size:,} weights\n| Type | RMSE / ggml's | With importance | Ours, M/s | ggml, M/s | Ratio |")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        values.tofile(folder / "values")
        importance.tofile(folder / "importance")
        for name, (_, _, most_error, least_speed) in TYPES.items():
            blocks, decoded, seconds = ours(args.ours, name, folder, False)
            plain, plain_seconds = ggml.quantize(name, values, None)
            searched, searched_seconds = ggml.quantize(name, values, importance)
            their_seconds = searched_seconds if name in ("q4_0", "q5_0") else plain_seconds
            error, speed = rmse(values, decoded) / rmse(values, plain), their_seconds / seconds
            guided = ours(args.ours, name, folder, True)[1]
            weighted = rmse(values, guided, importance) / rmse(values, searched, importance)
            rates = f"{values.size / seconds / 1e6:.0f} | {values.size / their_seconds / 1e6:.1f}"
            print(f"| {name} | {error:.4f} | {weighted:.4f} | {rates} | {speed:.1f} |", flush=True)
            same = np.array_equal(ggml.decode(name, blocks, values.size), decoded)
            checks = {"error": error <= most_error, "weighted error": weighted <= 1}
            checks |= {"speed": speed >= least_speed, "decoding": same}
            missed += [f"{name}: {what}" for what, holds in checks.items() if not holds]
    if missed:
        sys.exit("missed: " + ", ".join(missed))


if __name__ == "__main__":
    main()
