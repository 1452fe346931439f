#!/usr/bin/env python3
"""Write the converter's test fixtures with other people's code: torch's archives, and blocks that `gguf` decoded."""

from pathlib import Path
from typing import Any

import diffusers
import gguf
import numpy as np
import torch
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "convert" / "fixtures"
BLOCKS = ROOT / "quant" / "tests" / "blocks"

# Where each block format keeps its f16 scales.
SCALES = {"Q8_0": [0], "Q6_K": [208], "Q5_K": [0, 2], "Q5_0": [0], "Q4_K": [0, 2], "Q4_0": [0]}

Tensors = dict[str, torch.Tensor]


def write_blocks() -> None:
    """For each type: blocks of 512 values in random bytes, and then those values as f32."""
    BLOCKS.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for name, offsets in SCALES.items():
        kind = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (512 // length, size), np.uint8)
        for offset in offsets:
            blocks[:, offset : offset + 2] = random.normal(size=(len(blocks), 1)).astype("<f2").view(np.uint8)
        (BLOCKS / f"{name.lower()}.bin").write_bytes(blocks.tobytes() + gguf.dequantize(blocks, kind).tobytes())


def original_dit(dit: Tensors, encoder: Tensors) -> Tensors:
    inner = {
        "timestep_features.weight": dit["time_proj.weight"],
        "preprocess_conv.weight": dit["preprocess_conv.weight"],
        "postprocess_conv.weight": dit["postprocess_conv.weight"],
        "transformer.project_in.weight": dit["proj_in.weight"],
        "transformer.project_out.weight": dit["proj_out.weight"],
        "transformer.rotary_pos_emb.inv_freq": 1e4 ** -(torch.arange(16) / 16),
    }
    new, old = "transformer_blocks.0", "transformer.layers.0"
    inner[f"{old}.self_attn.to_qkv.weight"] = torch.cat([dit[f"{new}.attn.to_{x}.weight"] for x in "qkv"])
    inner[f"{old}.self_attn.to_out.weight"] = dit[f"{new}.attn.to_out.0.weight"]
    outer = {"cond_layer_logits": encoder["layer_weight_logits"], "cond_layer_scale": encoder["layer_scale"]}
    for part, norm_part in ("weight", "gamma"), ("bias", "beta"):
        outer[f"latent_conditioners.0.{part}"] = encoder[f"proj.{part}"]
        inner[f"to_timestep_embed.0.{part}"] = dit[f"time_embed.linear_1.{part}"]
        inner[f"to_timestep_embed.2.{part}"] = dit[f"time_embed.linear_2.{part}"]
        inner[f"{old}.pre_norm.{norm_part}"] = dit[f"{new}.norm1.{part}"]
        inner[f"{old}.ff_norm.{norm_part}"] = dit[f"{new}.norm2.{part}"]
        inner[f"{old}.ff.ff.0.proj.{part}"] = dit[f"{new}.ff_in.{part}"]
        inner[f"{old}.ff.ff.2.{part}"] = dit[f"{new}.ff_out.{part}"]
    return outer | {f"diffusion_transformer.{name}": tensor for name, tensor in inner.items()}


def original_vocoder(vocoder: Any) -> torch.nn.Module:
    """The same layers in the original's nested Sequentials, so that torch itself numbers them."""

    def holder(name: str, *layers: torch.nn.Module) -> torch.nn.Module:
        return torch.nn.ModuleDict({name: torch.nn.Sequential(*layers)})

    def unit(unit: Any) -> torch.nn.Module:
        return holder("block", unit.snake1, unit.conv1, unit.snake2, unit.conv2)

    blocks = [
        holder("block", block.snake1, block.conv_t1, *map(unit, [block.res_unit1, block.res_unit2, block.res_unit3]))
        for block in vocoder.blocks
    ]
    decoder = holder("model", vocoder.conv_in, *blocks, vocoder.snake_out, vocoder.conv_out)
    unused = {name: torch.nn.Linear(2, 2) for name in ("encoder", "mean_proj", "logs_proj", "flow")}
    return torch.nn.ModuleDict({"dec_in_proj": vocoder.dec_in_proj, "decoder": decoder, **unused})


def write_checkpoints() -> None:
    """One model's three f32 components in three layouts. The sizes are those of `configs` in the tests' support."""
    torch.manual_seed(0)
    modules: dict[str, Any] = {
        "condition_encoder": diffusers.MiniMaxMusic3ConditionEncoder(256, 3, 4),
        "transformer": diffusers.MiniMaxMusic3Transformer1DModel(4, 4, 1, 1, 64, 16, 32, 8),
        "vocoder": diffusers.MiniMaxMusic3Vocoder(4, 4, 16),
    }
    for name, module in modules.items():
        for tensor in module.state_dict().values():
            tensor.copy_(torch.randn(tensor.shape).bfloat16())  # few distinct bytes, so that Git packs them small
        save_file(module.state_dict(), FIXTURES / f"{name}.safetensors")

    dit = original_dit(modules["transformer"].state_dict(), modules["condition_encoder"].state_dict())
    save_file(dit, FIXTURES / "comfy_dit.safetensors")
    # What torch.save may also hold: a transposed view, a view at an offset, and a Parameter.
    name = "diffusion_transformer.transformer.project_in.weight"
    dit[name] = dit[name].T.contiguous().T
    dit["cond_layer_logits"] = torch.cat([torch.zeros(5), dit["cond_layer_logits"]])[5:]
    dit["cond_layer_scale"] = torch.nn.Parameter(dit["cond_layer_scale"])
    torch.save(dit, FIXTURES / "flowmatching_vae.pth")

    dav = original_vocoder(modules["vocoder"]).state_dict()
    save_file({k: v for k, v in dav.items() if k.startswith("dec")}, FIXTURES / "comfy_dav.safetensors")
    # torch names the folder inside the archive after the file, and the released one was renamed too.
    torch.save(dav, FIXTURES / "62000_generator.pth")
    (FIXTURES / "62000_generator.pth").replace(FIXTURES / "dav.pth")
    torch.save({"epoch": 2**40, "lr": 0.1, "state_dict": dav}, FIXTURES / "dav_wrapped.pth", pickle_protocol=4)
    torch.save({"module": torch.nn.Identity()}, FIXTURES / "with_code.pth")


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True, exist_ok=True)
    write_blocks()
    write_checkpoints()
