#!/usr/bin/env python3
"""Trains the demo model, from diffusers' own modules, on the music of music.py. It needs tools/requirements.txt."""

import argparse
import math
import random
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import captions
import checkpoint
import music
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

COMPOSER = ["language_model", "rvq_depth_decoder", "condition_encoder"]
IGNORED = -100
# Built into the heads. At 1, about one song in five draws a code that never occurs, and stumbles.
TEMPERATURE = 0.6
Losses = dict[str, torch.Tensor]


def optimise(modules: list[Any], steps: int, rate: float, losses: Callable[[int], Losses]) -> None:
    parameters = [parameter for module in modules for parameter in module.parameters()]
    optimiser = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    started = time.monotonic()
    history: dict[str, list[float]] = defaultdict(list)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 100, 1, 2 * (1 - step / steps))
        parts = losses(step)
        optimiser.zero_grad()
        torch.stack(list(parts.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        for name, loss in parts.items():
            history[name].append(loss.item())
        if step % 100 == 99:
            report = "  ".join(f"{name} {fmean(values):.4f}" for name, values in history.items())
            print(f"{step + 1:5}/{steps}  {time.monotonic() - started:4.0f} s  {report}", flush=True)
            history.clear()


def any_song(rng: random.Random) -> tuple[list[str], music.Song]:
    tempo, mode = rng.choice(list(music.BEAT_FRAMES)), rng.choice(list(music.BARS))
    return [tempo, mode], music.compose(rng, tempo, mode)


class Composer:
    """The language model, the depth decoder and the condition encoder, on known codes."""

    def __init__(self, modules: list[Any], tokenizer: Tokenizer) -> None:
        self.lm, self.depth, self.encoder = modules
        self.first_code = tokenizer.get_vocab_size()
        self.stop = captions.control(tokenizer, "audio_end")

    def forward(self, prompts: list[list[int]], codes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The LM's states before each frame and after the last, and the depth decoder's within each frame."""
        embed, (batch, frames, _) = self.lm.model.embed_tokens, codes.shape
        semantic = embed(codes[..., :1] + self.first_code)
        residual = self.depth.audio_embeddings(
            codes[..., 1:] + torch.arange(music.CODEBOOKS - 1) * music.RESIDUAL_CODES
        )
        fed_back = (semantic[:, :, 0] + residual.sum(2)) / math.sqrt(music.CODEBOOKS)
        rows = [torch.cat([embed(torch.tensor(ids)), song]) for ids, song in zip(prompts, fed_back, strict=True)]
        states = self.lm.model(inputs_embeds=torch.nn.utils.rnn.pad_sequence(rows, True), use_cache=False)[0]
        states = torch.stack([row[len(ids) - 1 : len(ids) + frames] for ids, row in zip(prompts, states, strict=True)])
        tokens = self.depth.projection(torch.cat([states[:, :-1, None], semantic, residual[:, :, :-1]], 2))
        return states, self.depth(tokens.flatten(0, 1))[:, 1:].unflatten(0, (batch, frames))

    def condition(self, states: torch.Tensor, depth_states: torch.Tensor) -> torch.Tensor:
        condition: torch.Tensor = self.encoder(torch.cat([states[:, :-1], depth_states.flatten(2)], 2))
        return condition


def stretch(frames: torch.Tensor, latents: int) -> torch.Tensor:
    """From `[batch, frames, channels]` to `[batch, channels, latents]`, as the condition encoder does it."""
    return F.interpolate(frames.transpose(1, 2), latents, mode="nearest")


def train_composer(root: Path, tokenizer: Tokenizer, rng: random.Random, steps: int) -> None:
    modules = [checkpoint.build(name, tokenizer) for name in COMPOSER]
    model = Composer(modules, tokenizer)
    for table in (model.lm.model.embed_tokens, model.depth.audio_embeddings, model.depth.pos_embedding):
        torch.nn.init.normal_(table.weight, std=0.5)
    head_rows = [*range(model.first_code, model.first_code + music.SEMANTIC_CODES), model.stop]

    # One code in a whole song shows the mode, which is too faint a signal. This head, which is not kept, amplifies it.
    mode_probe = torch.nn.Linear(checkpoint.HIDDEN, len(music.BARS))

    def losses(step: int) -> Losses:
        # Openings teach the caption; excerpts teach the tune; a few whole songs teach long distances.
        batch, frames, extra_words = (1, 340, 80) if step % 8 == 7 else (12, 1, 6) if step % 3 == 1 else (6, 48, 2)
        songs = [any_song(rng) for _ in range(batch)]
        room = [len(song.codes) - frames for _, song in songs]
        starts = [0 if frames < 10 else min(max(rng.randint(-20, last + 40), 0), last) for last in room]
        prompts = [captions.prompt(rng, tokenizer, traits, extra_words) for traits, _ in songs]
        codes, latents, following = [], [], []
        for (_, song), start in zip(songs, starts, strict=True):
            codes.append(torch.tensor(song.codes[start : start + frames]))
            latents.append(torch.tensor(song.latents[start : start + frames]))
            following.append(song.codes[start + frames, 0] if start + frames < len(song.codes) else len(head_rows) - 1)
        states, depth_states = model.forward(prompts, torch.stack(codes))

        # Nothing foretells the first frame of an excerpt from the middle.
        targets = torch.stack(codes)
        targets[torch.tensor(starts) > 0, 0] = IGNORED
        semantic_targets = torch.cat([targets[..., 0], torch.tensor(following)[:, None]], 1)
        semantic = F.linear(states, model.lm.lm_head.weight[head_rows])
        residual = torch.stack([head(depth_states[:, :, k]) for k, head in enumerate(model.depth.audio_heads)], 2)
        parts = {
            "semantic": F.cross_entropy(semantic.flatten(0, 1), semantic_targets.flatten()),
            "residual": 2 * F.cross_entropy(residual.flatten(0, 2), targets[..., 1:].flatten()),
        }
        modes = torch.tensor([list(music.BARS).index(mode) for (_, mode), _ in songs])
        hint = {"mode": F.cross_entropy(mode_probe(states[:, 0]), modes) / 2}
        if frames < 10:
            return {f"opening {name}": loss / 2 for name, loss in parts.items()} | hint
        # The condition learns to be the latents, which leaves the DiT only the noise to remove.
        condition = model.condition(states, depth_states).transpose(1, 2)
        wanted = stretch(torch.stack(latents), condition.shape[2])
        return parts | hint | {"condition": F.mse_loss(condition[..., 7:], wanted[..., 7:])}

    optimise([*modules, mode_probe], steps, 1e-3, losses)
    for head in (model.lm.lm_head, *model.depth.audio_heads):
        head.weight.data /= TEMPERATURE
    for name, module in zip(COMPOSER, modules, strict=True):
        checkpoint.save(root, name, module)


def train_transformer(root: Path, tokenizer: Tokenizer, rng: random.Random, steps: int) -> None:
    composer = Composer([checkpoint.load(root, name, tokenizer) for name in COMPOSER], tokenizer)
    conditions, targets = [], []
    with torch.no_grad():
        for _ in range(200):
            traits, song = any_song(rng)
            ids = captions.prompt(rng, tokenizer, traits, 10)
            conditions.append(composer.condition(*composer.forward([ids], torch.tensor(song.codes)[None]))[0])
            targets.append(stretch(torch.tensor(song.latents)[None], len(conditions[-1]))[0].T)
    condition, target = torch.cat(conditions), torch.cat(targets)
    dit = checkpoint.build("transformer", tokenizer)

    def losses(step: int) -> Losses:
        # Short excerpts give many noise levels for their cost. The time is one token, which long ones must still find.
        length = rng.choice([16, 32, 64, 128, 345, 689] if step > steps // 4 else [16, 32])
        batch = max(2, 768 // length)
        places = torch.randint(len(target) - length, (batch, 1)) + torch.arange(length)
        data, kept = target[places].transpose(1, 2), torch.rand(batch, 1, 1) > 0.15
        noise, times = torch.randn(data.shape), (torch.arange(batch) + torch.rand(batch)) / batch * 0.98
        noisy = torch.lerp(noise, data, times[:, None, None])
        return {"velocity": F.mse_loss(dit(noisy, times, condition[places] * kept)[0], data - noise)}

    optimise([dit], steps, 2e-3, losses)
    checkpoint.save(root, "transformer", dit)


def train_vocoder(root: Path, tokenizer: Tokenizer, rng: random.Random, steps: int) -> None:
    vocoder = checkpoint.build("vocoder", tokenizer)
    # The task is nearly linear, so start the network that way.
    for name, parameter in vocoder.named_parameters():
        if name.endswith("alpha"):
            torch.nn.init.constant_(parameter, 0.02)
        elif name.endswith(("bias", "conv2.weight_g")):
            torch.nn.init.zeros_(parameter)
    pool = stretch(torch.cat([torch.tensor(any_song(rng)[1].latents) for _ in range(40)])[None], 48_000)[0]

    def losses(_step: int) -> Losses:
        latents = pool[:, torch.randint(pool.shape[1] - 12, (3, 1)) + torch.arange(12)].transpose(0, 1)
        latents = latents + torch.randn(latents.shape) * rng.choice([0.1, 1.0])
        error = (vocoder(latents) - music.synthesise(latents)).square().mean()
        return {"log error": error.log10()}

    optimise([vocoder], steps, 3e-3, losses)
    checkpoint.save(root, "vocoder", vocoder)


def main() -> None:
    stages = {
        "composer": (train_composer, 2800),
        "transformer": (train_transformer, 6000),
        "vocoder": (train_vocoder, 3000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the checkpoint's folder; the shipped one is demo/")
    parser.add_argument("--stages", nargs="+", choices=list(stages), default=list(stages))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    # One thread sums in one order.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)

    tokenizer = captions.build_tokenizer()
    (args.out / "tokenizer").mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(args.out / "tokenizer" / "tokenizer.json"), pretty=False)
    for stage in args.stages:
        print(stage, flush=True)
        torch.manual_seed(args.seed)
        train, steps = stages[stage]
        train(args.out, tokenizer, random.Random(args.seed), steps)


if __name__ == "__main__":
    main()
