#!/usr/bin/env python3
"""Read and dequantize every GGUF of a package with Python's `gguf`, which shares no code with m3.

With --source, each tensor is also compared with the diffusers checkpoint that it was made from.
"""

import argparse
import json
import sys
from pathlib import Path

import gguf
import numpy as np

# The largest relative RMS error of a tensor: about 1.5 times what each type gives on normal values.
BUDGETS = {"F32": 0.0, "F16": 4e-4, "BF16": 3e-3, "Q8_0": 8e-3, "Q6_K": 0.03, "Q5_K": 0.055, "Q5_0": 0.065}
BUDGETS |= {"Q4_K": 0.11, "Q4_0": 0.13, "I8": 0.012}


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """F32, F16 and BF16 tensors, as float32."""
    data = np.fromfile(path, np.uint8)
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        raw = data[start + begin : start + end]
        bits = raw.view("<u2").astype("<u4") << 16 if entry["dtype"] == "BF16" else raw
        values = bits.view("<f2").astype("<f4") if entry["dtype"] == "F16" else bits.view("<f4")
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def decode_q8_r(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """With the rotation as a whole matrix, which m3 never forms."""
    rotation: np.ndarray = np.ones((1, 1))
    while len(rotation) < 256 and codes.shape[1] % (4 * len(rotation)) == 0:
        rotation = np.kron(rotation, 0.5 - np.eye(4)[::-1])
    groups = codes.reshape(len(codes), -1, len(rotation))
    values: np.ndarray = (groups @ rotation).reshape(codes.shape) * scales[:, None]
    return values


def slim_rows(tokenizer_json: str, count: int) -> list[int]:
    """The rows of a full head that a slim one keeps: the codes, then stop."""
    ids = {token["content"]: token["id"] for token in json.loads(tokenizer_json)["added_tokens"]}
    first_code = max(ids.values()) + 1
    return [*range(first_code, first_code + count - 1), ids["<|audio_end|>"]]


def check(path: Path, source: Path | None) -> list[str]:
    """What is wrong with one file."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    originals: dict[str, np.ndarray] = {}
    for shard in (source / keys["m3.component"]).glob("*.safetensors") if source else []:
        originals |= read_safetensors(shard)

    faults = []
    if keys["audiocpp.tensor_names"] != [tensor.name for tensor in reader.tensors]:
        faults.append("audiocpp.tensor_names disagrees with the records")
    scales = {tensor.name: tensor.data for tensor in reader.tensors if tensor.name.endswith(".weight_scale")}
    if source and set(originals) != set(keys["audiocpp.tensor_names"]) - set(scales):
        return ["its tensors are not those of the source"]
    dims = iter(keys["audiocpp.tensor_shapes"])
    for tensor, rank in zip(reader.tensors, keys["audiocpp.tensor_ranks"], strict=True):
        if tensor.tensor_type.name == "I8":
            values = decode_q8_r(tensor.data, scales[f"{tensor.name}_scale"])
        else:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if values.shape != tuple(next(dims) for _ in range(rank)) or not np.isfinite(values).all():
            faults.append(f"{tensor.name} has the wrong shape, or is not finite")
        elif source and tensor.name not in scales:
            original = originals[tensor.name]
            if tensor.name == "lm_head.weight" and len(values) != len(original):
                original = original[slim_rows(keys["m3.tokenizer"], len(values))]
            error = np.linalg.norm(values - original) / np.linalg.norm(original)
            # Calibration lets the weights stray where the inputs are small, for less error in the output.
            is_calibrated = "m3.calibration" in keys and tensor.tensor_type.name.startswith("Q")
            if not error <= BUDGETS[tensor.tensor_type.name] * (1.5 if is_calibrated else 1):
                faults.append(f"{tensor.name} ({tensor.tensor_type.name}) is {error:.2%} off the source")
    print(f"{path.name}: {len(reader.tensors)} tensors, {'FAILED' if faults else 'ok'}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("--source", type=Path, help="a diffusers checkpoint small enough to hold in memory")
    args = parser.parse_args()
    paths = sorted(args.package.glob("*.gguf"))
    faults = [f"{path.name}: {fault}" for path in paths for fault in check(path, args.source)]
    if faults or not paths:
        sys.exit("\n".join(faults) or f"{args.package} holds no GGUF")


if __name__ == "__main__":
    main()
