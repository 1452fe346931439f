"""diffusers on PyTorch as a peer, in f32. Prints the seconds of one DiT step (both guidance rows) or one decode."""

import argparse
import time
import warnings
from collections.abc import Callable

import diffusers
import torch

WINDOW_LATENTS = 689
VOCODER_LATENTS = 172


def dit(layers: int) -> tuple[Callable[[int], object], int]:
    model = diffusers.MiniMaxMusic3Transformer1DModel(num_layers=layers).eval()

    def step(latents: int) -> object:
        # One row after the other, as the pipeline's guider runs them.
        noise, condition = torch.randn(1, 128, latents), torch.randn(1, latents, 2048)
        return [model(noise, torch.tensor([0.5]), row) for row in (condition, torch.zeros_like(condition))]

    return step, WINDOW_LATENTS


def vocoder() -> tuple[Callable[[int], object], int]:
    model = diffusers.MiniMaxMusic3Vocoder().eval()
    return lambda latents: model(torch.randn(1, 128, latents)), VOCODER_LATENTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["dit", "vocoder"])
    parser.add_argument("threads", type=int)
    parser.add_argument("layers", type=int)
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(args.threads)
    work, latents = dit(args.layers) if args.part == "dit" else vocoder()
    with torch.inference_mode():
        work(3)
        start = time.perf_counter()
        work(latents)
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
