#!/usr/bin/env python3
"""Write tests/golden/attention.safetensors: where transformers' Qwen3 looks among the lyrics, in a golden song.

It has [layers, heads, frames, lyric tokens], and each row is scaled to sum to 1. Needs only PyTorch and transformers.
"""

import json
from pathlib import Path

import seeded
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config, Qwen3Model

GOLDEN = Path(__file__).resolve().parents[2] / "tests" / "golden"
LYRICS_START, LYRICS_END, FIRST_CODE = 151673, 151674, 151675


def weight(component: str, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(seeded.weight(1, component, name, shape)).bfloat16().float()


@torch.no_grad()
def main() -> None:
    configs = json.loads((GOLDEN / "model.json").read_text())
    model = Qwen3Model(Qwen3Config(**configs["language_model"], attn_implementation="eager")).eval()
    for name, tensor in model.state_dict().items():
        tensor.copy_(weight("language_model", f"model.{name}", tuple(tensor.shape)))
    size = configs["rvq_depth_decoder"]["audio_vocab_size"]
    residuals = weight("rvq_depth_decoder", "audio_embeddings.weight", (7 * size, model.config.hidden_size))

    trace = load_file(GOLDEN / "traces" / "one_window.safetensors")
    ids = trace["prompt_ids"].view(2, -1)[0].long()
    codes = trace["codes"].view(-1, 8)[:-1].long()
    feedback = model.embed_tokens(FIRST_CODE + codes[:, 0]) + residuals[codes[:, 1:] + size * torch.arange(7)].sum(1)
    inputs = torch.cat([model.embed_tokens(ids), feedback / 8**0.5])
    layers = model(inputs_embeds=inputs[None], output_attentions=True).attentions

    lyrics = slice(ids.tolist().index(LYRICS_START) + 1, ids.tolist().index(LYRICS_END))
    attention = torch.cat(layers)[:, :, len(ids) :, lyrics]
    save_file({"attention": attention / attention.sum(-1, keepdim=True)}, GOLDEN / "attention.safetensors")


if __name__ == "__main__":
    main()
