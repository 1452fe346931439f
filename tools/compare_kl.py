#!/usr/bin/env python3
"""Compare our calibrated quantizers with ggml's on a trained language model, by KL from the unquantized one.

Both quantize every matrix of every layer, after the same calibration: ggml takes the inputs' mean squares, and m3 their
second moments. Calibration is on the even topics of Python's reference manual (`pydoc_data`) and, as in `m3-run
calibrate`, on what the model itself makes of some prompts. KL is measured on the odd topics, or on a text of yours.
Exits with 1 if a target is missed: on the manual, a KL of at most 0.085 for q4_0, and at most 0.75 of ggml's for each
type; on your text, 0.75 of ggml's for q4_0. With --mix, m3's measured mixes must give at most 0.6 of the KL of ggml's
Q4_K_M, and 0.8 of our own q5_k's, in no more bytes.

It needs tools/requirements.txt, cargo, and ggml's `ggml-base` as a shared library.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import kl_mix
import numpy as np
import torch
from compare_ggml import Ggml
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
TOKENS, PASSAGES = 512, 8
RUN = 256
TYPES = ["q4_0", "q4_k", "q5_k", "q6_k"]
MOST_KL, MOST_OF_GGML = 0.085, 0.75
# Each mix's rival, and the most that it may have of that one's KL.
MIX_RIVALS = {"q4_k_m": ("ggml", 0.6), "q5_k": ("uniform", 0.8)}

# The model writes on from the first tokens of each. Feedback gains little on kinds of text that it has not seen.
OPENINGS = [
    *(
        "It was late in the",
        "Once upon a time there",
        '"You cannot mean it,"',
        "O gentle night, thy",
        "My dear sister, I",
    ),
    *(
        "WASHINGTON (AP) --",
        "In 1848, the king",
        "Manchester United won the",
        "Preheat the oven to",
        "lol i cant believe",
    ),
    *(
        "The patient was given",
        "We prove that every",
        "The court held that",
        "Shares of the company",
        "Blessed are they who",
    ),
    *("def parse(line):", "#include <stdio.h>", "<div class=", "Q: Why does the", "1. Remove the cover"),
    *("La ciudad de los", "Der alte Mann ging", "This album is a", "Day three of our", "The species is found"),
    *("Man is born free", "ACT I. SCENE", "She had never liked", "Thanks for your email", "Smith, J. (1998)"),
]
OPENING_TOKENS, EACH = 4, 2
WRITTEN = 128

Results = dict[str, dict[str, float]]


def manual(tokenizer: Any, parity: int) -> torch.Tensor:
    """The openings of some topics. A few repeat others, so those are left out."""
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())]
    texts = [text for text in dict.fromkeys(texts) if not any(text[:300] in other[1:] for other in texts)]
    long = [ids[:TOKENS] for ids in tokenizer(texts, verbose=False).input_ids if len(ids) >= TOKENS]
    return torch.tensor(long[parity::2])


def passages_of(path: Path, tokenizer: Any) -> list[torch.Tensor]:
    try:
        ids = tokenizer(" ".join(path.read_text("utf-8-sig").split()), verbose=False).input_ids
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read --held-out {path} as UTF-8 text: {error}")
    if len(ids) < 64:
        sys.exit(f"--held-out {path} has {len(ids)} tokens; give at least 64, and better {TOKENS * PASSAGES}")
    return list(torch.tensor(ids).split(TOKENS)[:PASSAGES])


def written(model: Any, tokenizer: Any) -> torch.Tensor:
    torch.manual_seed(0)
    ids = torch.tensor([tokenizer(opening).input_ids[:OPENING_TOKENS] for opening in OPENINGS * EACH])
    lengths = {"min_length": WRITTEN, "max_length": WRITTEN}
    texts: torch.Tensor = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)
    return texts


def calibrate(model: Any, layers: list[Any], batches: list[torch.Tensor]) -> list[np.ndarray]:
    """For each layer, `[runs, RUN, RUN]`: the mean products of its inputs, padded with zeros to whole runs."""
    sums: list[Any] = [0.0] * len(layers)

    def observe(index: int, _layer: Any, inputs: tuple[torch.Tensor]) -> None:
        rows = inputs[0].flatten(0, 1)
        runs = torch.nn.functional.pad(rows, (0, -rows.shape[1] % RUN)).unflatten(1, (-1, RUN)).transpose(0, 1)
        sums[index] += (runs.mT @ runs).numpy()

    hooks = [layer.register_forward_pre_hook(partial(observe, index)) for index, layer in enumerate(layers)]
    for batch in batches:
        model.model(batch)
    for hook in hooks:
        hook.remove()
    return [total / sum(batch.numel() for batch in batches) for total in sums]


def build(*example: str) -> str:
    command = ["cargo", "build", "--locked", "--message-format", "json-render-diagnostics", *example]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return str(next(message["executable"] for message in messages if message.get("executable")))


class Quantizers:
    def __init__(self, library: Path, samples: int) -> None:
        self.ggml, self.samples = Ggml(library), samples
        self.program = build("--package", "m3-quant", "--features", "feedback", "--example", "feedback")

    def round_trip(self, who: str, name: str, values: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """ggml decodes both. Rows that are not whole blocks of a K type are padded with zeros for both."""
        if name == "f16":
            return values.astype(np.float16).astype(np.float32)
        width = values.shape[1]
        values = np.pad(values, ((0, 0), (0, -width % RUN if name.endswith("_k") else 0)))
        cols = values.shape[1]
        if who == "ggml":
            squares = moments.diagonal(0, 1, 2).reshape(-1)[:cols]
            decoded = self.ggml.quantize(name, values, np.maximum(squares / squares[:width].mean(), 1e-3), runs=1)[0]
        else:
            triangles = [run[np.tril_indices(min(RUN, cols - RUN * index))] for index, run in enumerate(moments)]
            given = np.concatenate([*triangles, values.reshape(-1)]).tobytes()
            blocks = subprocess.check_output([self.program, name, str(cols), str(self.samples)], input=given)
            decoded = self.ggml.decode(name, np.frombuffer(blocks, np.uint8), values.size)
        return decoded.reshape(values.shape)[:, :width]


class Subject:
    """The model, calibrated, with its layers' matrices as they were trained."""

    def __init__(self, name: str, tokenizer: Any, library: Path) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        modules = self.model.model.layers.named_modules(prefix="model.layers")
        self.layers = {f"{name}.weight": layer for name, layer in modules if isinstance(layer, torch.nn.Linear)}
        self.matrices = {name: layer.weight.numpy().copy() for name, layer in self.layers.items()}
        self.texts = manual(tokenizer, 0), written(self.model, tokenizer)
        batches = [*self.texts[0].split(4), *self.texts[1].split(8)]
        self.quantizers = Quantizers(library, sum(batch.numel() for batch in batches))
        self.moments = dict(zip(self.layers, calibrate(self.model, list(self.layers.values()), batches), strict=True))

    def judge(self, batches: list[torch.Tensor]) -> Callable[[kl_mix.Matrices], float]:
        """What gives the KL on these tokens, with some matrices replaced."""
        reference = [self.model(ids).logits.log_softmax(-1) for ids in batches]

        def put(matrices: kl_mix.Matrices) -> None:
            for name, values in matrices.items():
                self.layers[name].weight.copy_(torch.from_numpy(values))

        def divergence(replaced: kl_mix.Matrices) -> float:
            put(replaced)
            logs = (self.model(ids).logits.log_softmax(-1) for ids in batches)
            total = sum(float((p.exp() * (p - q)).sum()) for p, q in zip(reference, logs, strict=True))
            put({name: self.matrices[name] for name in replaced})
            return max(total, 0) / sum(ids.numel() for ids in batches)

        return divergence

    def rounded(self, who: str, mix: kl_mix.Mix) -> kl_mix.Matrices:
        def one(name: str) -> np.ndarray:
            return self.quantizers.round_trip(who, mix[name], self.matrices[name], self.moments[name])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return dict(zip(mix, pool.map(one, mix), strict=True))


def compare_types(
    subject: Subject, held_out: list[torch.Tensor], args: argparse.Namespace
) -> tuple[Results, list[str]]:
    divergence, results = subject.judge(held_out), {}
    for name in args.types:
        mix = dict.fromkeys(subject.matrices, name)
        results[name] = {who: divergence(subject.rounded(who, mix)) for who in ("ours", "ggml")}
    judged = {name: kl for name, kl in results.items() if name in (["q4_0"] if args.held_out else TYPES)}
    missed = [
        f"{name} is above {MOST_OF_GGML} of ggml's"
        for name, kl in judged.items()
        if not kl["ours"] <= MOST_OF_GGML * kl["ggml"]
    ]
    if not args.held_out and "q4_0" in results and not results["q4_0"]["ours"] <= MOST_KL:
        missed.append(f"q4_0 is above {MOST_KL}")
    return results, missed


def compare_mixes(subject: Subject, held_out: list[torch.Tensor]) -> tuple[Results, list[str]]:
    matrices = subject.matrices
    rivals = [kl_mix.q4_k_m(matrices, len(subject.model.model.layers)), dict.fromkeys(matrices, "q5_k")]
    # Costs are measured on 1,024 of the calibration's tokens, of both its kinds.
    trial = subject.judge([torch.cat([subject.texts[0][:4, :WRITTEN], subject.texts[1][:20:5]])])
    budgets = [kl_mix.size(rival, matrices) for rival in rivals]
    program, samples = build("--example", "mix"), subject.quantizers.samples
    mixes = kl_mix.choose(program, matrices, subject.moments, samples, trial, budgets)

    divergence, results, missed = subject.judge(held_out), {}, []
    for (name, (who, most)), rival, mix, budget in zip(MIX_RIVALS.items(), rivals, mixes, budgets, strict=True):
        ours, theirs = divergence(subject.rounded("ours", mix)), divergence(subject.rounded(who, rival))
        used = kl_mix.size(mix, matrices)
        results[name] = {"ours": ours, who: theirs, "ours_bytes": used, f"{who}_bytes": budget}
        if not (ours <= most * theirs and used <= budget):
            missed.append(f"the mix of {name}'s size is above {most} of its KL, or is larger")
    return results, missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libggml-base.so")
    parser.add_argument("--held-out", type=Path, metavar="TEXT_FILE", help="measure on the start of this text")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--types", nargs="+", choices=[*TYPES, "q5_0", "q8_0"], default=TYPES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mix", action="store_true", help="compare mixes of types that m3 measures and chooses")
    args = parser.parse_args()
    if not args.library.is_file():
        parser.error(f"{args.library} is not a file; build ggml with -DBUILD_SHARED_LIBS=ON")
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    held_out = passages_of(args.held_out, tokenizer) if args.held_out else list(manual(tokenizer, 1)[:PASSAGES])
    subject, batches = Subject(args.model, tokenizer, args.library.resolve()), [ids[None] for ids in held_out]
    results, missed = compare_mixes(subject, batches) if args.mix else compare_types(subject, batches, args)
    if args.json:
        print(json.dumps(results))
    else:
        print(
            f"KL in nats, over {sum(map(len, held_out)):,} tokens\n| Type | m3 | Against | Ratio |\n|---|---|---|---|"
        )
        for name, figures in results.items():
            (_, ours), (who, theirs), *_ = figures.items()
            print(f"| {name} | {ours:.4f} | {who}: {theirs:.4f} | {ours / theirs:.2f} |")
    if missed:
        sys.exit("missed: " + ", ".join(missed))


if __name__ == "__main__":
    main()
