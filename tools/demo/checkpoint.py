"""The demo model's modules, and their folder: an ordinary checkpoint in the diffusers layout."""

from pathlib import Path
from typing import Any

import diffusers
import music
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import Qwen3Config, Qwen3ForCausalLM

# The narrowest rows that the k-quants can hold.
HIDDEN = 256
CHANNELS = 2 * len(music.PITCHES)


def build(name: str, tokenizer: Tokenizer) -> Any:
    match name:
        case "language_model":
            config: dict[str, Any] = {
                "vocab_size": tokenizer.get_vocab_size() + music.SEMANTIC_CODES,
                "semantic_vocab_size": music.SEMANTIC_CODES,
                "hidden_size": HIDDEN,
                "intermediate_size": 256,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "num_key_value_heads": 1,
                "head_dim": 64,
                "max_position_embeddings": 10240,
                "rope_theta": 1_000_000,
                "tie_word_embeddings": False,
                "architectures": ["Qwen3ForCausalLM"],
            }
            return Qwen3ForCausalLM(Qwen3Config(**config))
        case "rvq_depth_decoder":
            return diffusers.MiniMaxMusic3RVQDepthDecoder(HIDDEN, 1, 4, 128, music.RESIDUAL_CODES, music.CODEBOOKS)
        case "condition_encoder":
            return diffusers.MiniMaxMusic3ConditionEncoder(HIDDEN, music.CODEBOOKS, CHANNELS)
        case "transformer":
            return diffusers.MiniMaxMusic3Transformer1DModel(CHANNELS, CHANNELS, 2, 2, 64, 160, 16, 32)
        case _:
            return diffusers.MiniMaxMusic3Vocoder(CHANNELS, 32, 64)


def weights_path(root: Path, name: str) -> Path:
    return root / name / ("model.safetensors" if name == "language_model" else "diffusion_pytorch_model.safetensors")


def save(root: Path, name: str, module: Any) -> None:
    (root / name).mkdir(parents=True, exist_ok=True)
    if name == "language_model":
        module.config.save_pretrained(root / name)
    else:
        module.save_config(root / name)
    dtype = torch.bfloat16 if name in ("language_model", "rvq_depth_decoder") else torch.float16
    tensors = {key: tensor.to(dtype).contiguous() for key, tensor in module.state_dict().items()}
    save_file(tensors, weights_path(root, name), {"format": "pt"})


def load(root: Path, name: str, tokenizer: Tokenizer) -> Any:
    module = build(name, tokenizer)
    module.load_state_dict(load_file(weights_path(root, name)))
    return module
