#!/usr/bin/env python3
"""Compare our q4_0 with ggml's on a trained language model, by KL from the unquantized one on held-out text.

It needs what compare_ggml.py needs. Both quantize every matrix of every layer. The text is Python's reference manual
(`pydoc_data`): importance is measured on its even topics and KL on its odd ones. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from compare_ggml import Ggml, ours
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS, PASSAGES = 512, 8


def passages(tokenizer: Any, parity: int) -> torch.Tensor:
    """The openings of some topics. A few repeat others, so those are left out."""
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())]
    texts = [text for text in dict.fromkeys(texts) if not any(text[:300] in other[1:] for other in texts)]
    long = [ids[:TOKENS] for ids in tokenizer(texts).input_ids if len(ids) >= TOKENS]
    return torch.tensor(long[parity::2][:PASSAGES])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libggml-base.so")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ours", type=Path, default=Path("target/release/examples/quantize"))
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer, ggml = AutoTokenizer.from_pretrained(args.model), Ggml(args.library)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    layers = [layer for layer in model.model.layers.modules() if isinstance(layer, torch.nn.Linear)]
    originals = [layer.weight.numpy().copy() for layer in layers]

    squares: dict[int, Any] = defaultdict(float)

    def observe(index: int, _layer: Any, inputs: tuple[torch.Tensor]) -> None:
        squares[index] += inputs[0].square().sum((0, 1)).numpy()

    hooks = [layer.register_forward_pre_hook(partial(observe, index)) for index, layer in enumerate(layers)]
    model.model(passages(tokenizer, 0))
    for hook in hooks:
        hook.remove()
    held_out = passages(tokenizer, 1)
    reference = [model(ids[None]).logits[0].log_softmax(1) for ids in held_out]

    def quantize(who: str, values: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        if who == "ggml":
            return ggml.quantize("q4_0", values, importance, runs=1)[0]
        with tempfile.TemporaryDirectory() as folder:
            values.tofile(Path(folder, "values"))
            if importance is not None:
                importance.tofile(Path(folder, "importance"))
            return ours(args.ours, "q4_0", Path(folder), importance is not None)[1]

    kl = {}
    print(f"{held_out.numel():,} tokens\n| q4_0 | Importance | KL, nats | Standard error |\n|---|---|---|---|")
    for weighed in (False, True):
        for who in ("ggml", "ours"):
            for index, (layer, values) in enumerate(zip(layers, originals, strict=True)):
                # Scaled and floored as m3-convert does it.
                importance = np.maximum(squares[index] / squares[index].mean(), 1e-3) if weighed else None
                layer.weight.copy_(torch.from_numpy(quantize(who, values, importance)).view(values.shape))
            logs = (model(ids[None]).logits[0].log_softmax(1) for ids in held_out)
            means = np.array([(p.exp() * (p - q)).sum(1).mean() for p, q in zip(reference, logs, strict=True)])
            kl[who, weighed], error = means.mean(), means.std(ddof=1) / np.sqrt(len(means))
            print(f"| {who} | {'yes' if weighed else 'no'} | {means.mean():.3f} | {error:.3f} |", flush=True)
    plain = kl["ggml", False]
    if kl["ours", False] > 0.9 * plain or kl["ours", True] > min(0.7 * plain, kl["ggml", True]):
        sys.exit("a target was missed")


if __name__ == "__main__":
    main()
