"""diffusers' whole pipeline as a peer, in f32 on untrained weights. Prints the seconds that one song takes."""

import argparse
import json
import lzma
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

ROOT = Path(__file__).resolve().parents[2]
STOP = 151670


def load_pipeline(layers: int) -> Any:
    """The released model's shapes, with fewer layers in the language model and the DiT."""
    config = json.loads((ROOT / "sidecars" / "language_model.json").read_text())
    config |= {"num_hidden_layers": layers, "layer_types": None}
    modules = {
        "language_model": Qwen3ForCausalLM(Qwen3Config(**config)),
        "rvq_depth_decoder": diffusers.MiniMaxMusic3RVQDepthDecoder(),
        "condition_encoder": diffusers.MiniMaxMusic3ConditionEncoder(),
        "transformer": diffusers.MiniMaxMusic3Transformer1DModel(num_layers=layers),
        "vocoder": diffusers.MiniMaxMusic3Vocoder(),
    }
    # So that the stop code is never among the likeliest.
    modules["language_model"].lm_head.weight.data[STOP] = 0
    with tempfile.TemporaryDirectory() as folder:
        packed = (ROOT / "tests" / "golden" / "tokenizer.json.xz").read_bytes()
        Path(folder, "tokenizer.json").write_bytes(lzma.decompress(packed))
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, shift=1.0, invert_sigmas=True)
    pipeline = diffusers.MiniMaxMusic3Blocks().init_pipeline()
    modules = {name: module.eval() for name, module in modules.items()}
    pipeline.update_components(tokenizer=tokenizer, scheduler=scheduler, **modules)
    return pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", type=int)
    parser.add_argument("layers", type=int)
    parser.add_argument("seconds", type=float)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(args.threads)
    pipeline = load_pipeline(args.layers)
    # About as many tokens as m3's benchmark has.
    text = {"prompt": " ".join(["folk"] * 60), "lyrics": "la"}
    start = time.perf_counter()
    audio = pipeline(**text, audio_duration=args.seconds, num_inference_steps=30, output_type="pt", output="audios")
    seconds = time.perf_counter() - start
    assert audio.shape[-1] > 0.95 * args.seconds * 44_100, "the song ended early"
    print(seconds)


if __name__ == "__main__":
    main()
