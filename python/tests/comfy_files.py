"""The demo checkpoint, laid out as Comfy-Org's three files are, and an adapter for it."""

import json
import math
import re
from pathlib import Path

import numpy as np

DEMO = Path(__file__).parents[2] / "demo"
NAMES = {
    "text_encoders": "minimax_music3_text_encoder_demo.safetensors",
    "diffusion_models": "minimax_music3_dit_demo.safetensors",
    "vae": "minimax_music3_dav_demo.safetensors",
}
ADAPTER = "m3_demo_adapter.safetensors"

# Patterns in diffusers' names, with what takes their place, in order.
DEPTH = [
    (r"attn\.to_(.)[a-z]*", r"self_attn.\1_proj"),
    (r"(gate|up|down)_proj", r"mlp.\1_proj"),
    (r"^", "model.audio_decoder."),
    (r"audio_decoder\.audio_embeddings", "audio_extra_embedding"),
]
DIT = [
    (r"time_proj", "timestep_features"),
    (r"time_embed\.linear_(\d)", lambda match: f"to_timestep_embed.{2 * int(match[1]) - 2}"),
    (r"^proj_", "transformer.project_"),
    (r"transformer_blocks", "transformer.layers"),
    (r"attn\.(\w+)(\.0)?", r"self_attn.\1"),
    (r"(norm\d)\.weight", r"\1.gamma"),
    (r"(norm\d)\.bias", r"\1.beta"),
    (r"norm1", "pre_norm"),
    (r"norm2", "ff_norm"),
    (r"ff_in", "ff.ff.0.proj"),
    (r"ff_out", "ff.ff.2"),
    (r"^", "diffusion_transformer."),
]
ENCODER = [(r"^layer_(weight_)?", "cond_layer_"), (r"^proj", "latent_conditioners.0")]
UNIT = ["snake1", "conv1", "snake2", "conv2"]
VOCODER = [
    (r"res_unit(\d)\.(\w+)", lambda match: f"block.{int(match[1]) + 1}.block.{UNIT.index(match[2])}"),
    (r"snake1", "block.0"),
    (r"conv_t1", "block.1"),
    (r"^blocks\.(\d)", lambda match: f"decoder.model.{int(match[1]) + 1}"),
    (r"^conv_in", "decoder.model.0"),
    (r"^snake_out", "decoder.model.5"),
    (r"^conv_out", "decoder.model.6"),
]


def write(models, int8_dit=False):
    """Writes the files into a ComfyUI's models folder, and returns their paths."""
    text = read("language_model", [("^lm_head", "model.lm_head")]) | read("rvq_depth_decoder", DEPTH)
    text["tokenizer_json"] = as_tensor((DEMO / "tokenizer" / "tokenizer.json").read_bytes())

    dit = read("transformer", DIT) | read("condition_encoder", ENCODER)
    for module in [name.removesuffix("q.weight") for name in dit if name.endswith("to_q.weight")]:
        parts = [dit.pop(f"{module}{part}.weight") for part in "qkv"]
        dtype, (rows, columns), _ = parts[0]
        dit[f"{module}qkv.weight"] = (dtype, [3 * rows, columns], b"".join(data for *_, data in parts))
        if int8_dit:
            to_int8(dit, f"{module}qkv")

    paths = [Path(models, folder, name) for folder, name in NAMES.items()]
    for path, tensors in zip(paths, [text, dit, read("vocoder", VOCODER)], strict=True):
        save(path, tensors)
    return paths


def write_adapter(models, name=ADAPTER, seed=0):
    """Writes a LoRA of one matrix in each of the language model and the DiT, and returns its path."""
    random = np.random.default_rng(seed)
    tensors = {}
    for component, module in [
        ("language_model", "model.layers.0.self_attn.q_proj"),
        ("transformer", "transformer_blocks.0.attn.to_v"),
    ]:
        rows, columns = read(component, [])[f"{module}.weight"][1]
        for factor, shape in ("A", [4, columns]), ("B", [rows, 4]):
            values = random.normal(0, 0.2, shape).astype(np.float32)
            tensors[f"{module}.lora_{factor}.weight"] = ("F32", shape, values.tobytes())
    path = Path(models, "loras", name)
    save(path, tensors)
    return path


def to_int8(tensors, module):
    """Marks the weights as `int8_convrot` without rotating them, so they are valid but make other music."""
    _, shape, data = tensors[f"{module}.weight"]
    weights = np.frombuffer(data, np.float16).astype(np.float32).reshape(shape)
    scales = np.abs(weights).max(axis=1, keepdims=True) / 127
    marker = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": math.gcd(shape[1], 64)}
    tensors[f"{module}.weight"] = ("I8", shape, (weights / scales).round().astype(np.int8).tobytes())
    tensors[f"{module}.weight_scale"] = ("F32", scales.shape, scales.tobytes())
    tensors[f"{module}.comfy_quant"] = as_tensor(json.dumps(marker).encode())


def as_tensor(data):
    return "U8", [len(data)], data


def read(component, renames):
    """Each tensor as its type, shape and bytes, since NumPy has no bf16."""
    data = next((DEMO / component).glob("*.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        begin, end = entry["data_offsets"]
        tensors[name] = (entry["dtype"], entry["shape"], data[start + begin : start + end])
    return tensors


def save(path, tensors):
    header, body = {}, bytearray()
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
