"""llama.cpp as a peer: built here from the llama-cpp-python source package, and run on a GGUF of a Qwen3's shape."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_source
import numpy as np

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
AVX2 = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]


class Shape(NamedTuple):
    hidden: int
    inner: int
    vocabulary: int


# As many rows as m3's slim head has, less the one that would keep llama.cpp from repacking it.
MUSIC3 = Shape(4096, 12288, 16384)
HIGGS = Shape(2560, 9728, 8208)


def build(cache: Path, avx2: bool) -> Path:
    """The timing program. Only ggml's CPU library depends on the instruction set, so a change rebuilds little."""
    folder = cache / "llama-build"
    program = cache / ("llama-peer-avx2" if avx2 else "llama-peer-native")
    if program.exists():
        return program
    source = llama_source.fetch(cache)
    parts = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DBUILD_SHARED_LIBS=OFF",
        *parts,
        *(AVX2 if avx2 else ["-DGGML_NATIVE=ON"]),
    ]
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run([cmake, "-S", source, "-B", folder, *options], check=True, stdout=sys.stderr)
    subprocess.run(
        [cmake, "--build", folder, "--target", "llama", f"-j{os.cpu_count()}"], check=True, stdout=sys.stderr
    )
    libraries = [next(folder.rglob(f"lib{name}.a")) for name in ("llama", "ggml", "ggml-cpu", "ggml-base")]
    includes = [f"-I{source / part}" for part in ("include", "ggml/include")]
    driver = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", "-O2", "-w", "-fopenmp", *includes, driver, *libraries, "-ldl", "-o", program], check=True)
    return program


def write_model(path: Path, type_name: str, layers: int, shape: Shape = MUSIC3) -> None:
    """Every matrix in one type. Random bytes from 1 to 15 are valid blocks in every format, with small scales."""
    hidden, inner, vocabulary = shape
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    pattern = np.random.default_rng(0).integers(
        1, 16, hidden * max(inner, vocabulary) // block_len * block_bytes, np.uint8
    )
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(layers)
    writer.add_context_length(10240)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    matrices = {"token_embd": (vocabulary, hidden), "output": (vocabulary, hidden)}
    norms = {"output_norm": hidden}
    for layer in range(layers):
        shapes = {
            "attn_q": (queries, hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_output": (hidden, queries),
        }
        shapes |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
        widths = {"attn_norm": hidden, "ffn_norm": hidden, "attn_q_norm": HEAD_DIM, "attn_k_norm": HEAD_DIM}
        matrices |= {f"blk.{layer}.{name}": size for name, size in shapes.items()}
        norms |= {f"blk.{layer}.{name}": width for name, width in widths.items()}
    for name, (rows, cols) in matrices.items():
        writer.add_tensor(
            f"{name}.weight", pattern[: rows * cols // block_len * block_bytes].reshape(rows, -1), raw_dtype=kind
        )
    for name, width in norms.items():
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output(command: list[str]) -> str:
    """What a program prints. Its chatter is shown only if it fails."""
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}{command[0]} failed")
    return result.stdout


def measure(program: Path, model: Path, threads: int, prompt: int, steps: int, rows: list[int]) -> dict[str, float]:
    """Seconds for a token of the prompt, and for a step of each number of rows."""
    command = [str(word) for word in (program, model, threads, prompt, steps, *rows)]
    return dict(json.loads(output(command)))
