#!/usr/bin/env python3
"""Write the traces and prompt ids in tests/golden, by running the diffusers pipeline on seeded weights.

The pipeline's own code decides everything but the random numbers, which are replaced by m3's. So m3 must draw the
very same codes, which tests its sampler against the reference's. Needs tools/requirements.txt.
"""

import json
import lzma
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import prompts
import seeded
import torch
from diffusers.modular_pipelines.minimax_music3 import denoise, encoders
from safetensors.torch import save_file
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

GOLDEN = Path(__file__).resolve().parents[2] / "tests" / "golden"
WEIGHT_SEED = 1
STOP, FIRST_CODE, CODES = 151670, 151675, 16384
VALUES_KEPT = 2500
CLASSES: dict[str, Callable[..., Any]] = {
    "language_model": lambda **config: Qwen3ForCausalLM(Qwen3Config(**config)),
    "rvq_depth_decoder": diffusers.MiniMaxMusic3RVQDepthDecoder,
    "condition_encoder": diffusers.MiniMaxMusic3ConditionEncoder,
    "transformer": diffusers.MiniMaxMusic3Transformer1DModel,
    "vocoder": diffusers.MiniMaxMusic3Vocoder,
}


@dataclass(frozen=True)
class Case:
    duration: float
    caption: str = prompts.WRITTEN[0][0]
    lyrics: str = prompts.WRITTEN[0][1]
    seed: int = 7
    steps: int = 2
    guidance: float = 1.7
    ar_guidance: float = 1.5
    top_k: int = 50
    # Untrained weights never stop. With this, the head's stop row becomes 1.25 times this code's.
    stop_like: int | None = None


def load_pipeline() -> Any:
    configs = json.loads((GOLDEN / "model.json").read_text())
    modules = {name: build(**configs[name]).eval() for name, build in CLASSES.items()}
    for component, module in modules.items():
        stored = torch.bfloat16 if component in ("language_model", "rvq_depth_decoder") else torch.float32
        for name, tensor in module.state_dict().items():
            values = torch.from_numpy(seeded.weight(WEIGHT_SEED, component, name, tuple(tensor.shape)))
            if name == "lm_head.weight":
                values[STOP] *= 0.1
            tensor.copy_(values.to(stored))
    return pipeline_of(modules)


def pipeline_of(modules: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_bytes(lzma.decompress((GOLDEN / "tokenizer.json.xz").read_bytes()))
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, shift=1.0, invert_sigmas=True)
    pipeline = diffusers.MiniMaxMusic3Blocks().init_pipeline()
    pipeline.update_components(tokenizer=tokenizer, scheduler=scheduler, **modules)
    return pipeline


class Chance:
    """Stands in for PyTorch's random numbers, and remembers what it drew."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.codes: list[int] = []
        self.noise: list[torch.Tensor] = []

    def multinomial(self, chances: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        step, codebook = divmod(len(self.codes), 8)
        rows = [*range(FIRST_CODE, FIRST_CODE + CODES), STOP] if codebook == 0 else list(range(chances.shape[1]))
        noise = torch.from_numpy(seeded.gumbel(self.seed, step, codebook, len(rows)))
        self.codes.append(int((chances[0, rows].cpu().double().log() + noise).argmax()))
        return torch.tensor([[rows[self.codes[-1]]]], device=chances.device)

    def randn_tensor(self, shape: tuple[int, int, int], device: torch.device, **_: Any) -> torch.Tensor:
        _batch, channels, latents = shape
        values = seeded.normal(self.seed, len(self.noise), latents * channels)
        self.noise.append(torch.from_numpy(values).view(latents, channels).T)
        return self.noise[-1][None].to(device, copy=True)


def run(pipeline: Any, case: Case) -> dict[str, torch.Tensor]:
    chance, head = Chance(case.seed), pipeline.language_model.lm_head
    logits: dict[str, list[torch.Tensor]] = defaultdict(list)
    stop_first = [STOP, *range(FIRST_CODE, FIRST_CODE + CODES)]
    pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=case.guidance))
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "multinomial", chance.multinomial))
        stack.enter_context(patch.object(denoise, "randn_tensor", chance.randn_tensor))
        stack.enter_context(
            patch.multiple(
                encoders, _AR_CFG_SCALE=case.ar_guidance, _AR_CFG_TOP_K=case.top_k, _AR_SAMPLING_TOP_K=case.top_k
            )
        )
        stack.enter_context(
            head.register_forward_hook(lambda _, __, out: logits["semantic"].append(out[:, stop_first]))
        )
        for depth_head in pipeline.rvq_depth_decoder.audio_heads:
            stack.enter_context(depth_head.register_forward_hook(lambda _, __, out: logits["depth"].append(out)))
        if case.stop_like is not None:
            stack.callback(head.weight.data.copy_, head.weight.data.clone())
            head.weight.data[STOP] = 1.25 * head.weight.data[FIRST_CODE + case.stop_like]
        state = pipeline(
            prompt=case.caption,
            lyrics=case.lyrics,
            audio_duration=case.duration,
            num_inference_steps=case.steps,
            output_type="pt",
        )

    steps = len(chance.codes) // 8
    return {
        "prompt_ids": state.get("text_ids").int(),
        "codes": torch.tensor(chance.codes[: 8 * steps], dtype=torch.int32).view(steps, 8),
        "semantic_logits": torch.stack(logits["semantic"][:steps]),
        "depth_logits": torch.stack(logits["depth"]).unflatten(0, (steps, 7)),
        "frame_hiddens": state.get("frame_hiddens")[0],
        "audio": state.get("audios")[0],
        **{f"noise.{index}": noise for index, noise in enumerate(chance.noise)},
        **{f"latents.{index}": latents[0] for index, latents in enumerate(state.get("latent_chunks"))},
    }


def save(name: str, case: Case, trace: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Keeps the integers whole, and of the floats every n-th value. Returns the case's entry in the index."""
    strides = {
        seam: max(1, tensor.numel() // VALUES_KEPT) | 1 if tensor.is_floating_point() else 1
        for seam, tensor in trace.items()
    }
    thinned = {seam: tensor.flatten()[:: strides[seam]].contiguous() for seam, tensor in trace.items()}
    save_file(thinned, GOLDEN / "traces" / f"{name}.safetensors")
    return asdict(case) | {
        "name": name,
        "seams": {seam: [list(tensor.shape), strides[seam]] for seam, tensor in trace.items()},
    }


def prompt_ids(pipeline: Any) -> list[dict[str, Any]]:
    tokenize = encoders.MiniMaxMusic3TokenizeStep().init_pipeline()
    tokenize.update_components(tokenizer=pipeline.tokenizer)
    return [
        {
            "caption": caption,
            "lyrics": lyrics,
            "ids": tokenize(prompt=caption, lyrics=lyrics, output="text_ids")[0].tolist(),
        }
        for caption, lyrics in prompts.texts(200)
    ]


def write_lines(name: str, entries: list[dict[str, Any]]) -> None:
    (GOLDEN / name).write_text("".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries))


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    pipeline = load_pipeline()
    short = Case(duration=1.0, steps=3)
    cases = {
        "one_window": short,
        "several_windows": Case(duration=13.0),
        "short_last_window": Case(duration=8.05, seed=8),
        "early_stop": replace(short, stop_like=int(run(pipeline, short)["codes"][12, 0])),
        "other_settings": Case(duration=0.3, seed=2**40 + 9, steps=7, guidance=3.0, ar_guidance=2.5, top_k=4),
        "no_guidance": Case(duration=0.04, guidance=1.0, ar_guidance=1.0),
    }
    write_lines("traces.jsonl", [save(name, case, run(pipeline, case)) for name, case in cases.items()])
    write_lines("prompts.jsonl", prompt_ids(pipeline))


if __name__ == "__main__":
    main()
