"""Serves google/ddpm-cifar10-32, written as a flow, to runtime/examples/trained_flow.rs. It needs tools/requirements.txt.

All numbers are f32. A request on stdin is a time, the rows to run, and four pictures. The reply is their velocity and,
for two rows, what guidance adds to it. The model has no condition, so the second row is the model without the attention
of its first half.
"""

import argparse
import math
import sys
from typing import Any

import numpy as np
import torch
from diffusers import UNet2DModel

MODEL, REVISION = "google/ddpm-cifar10-32", "267b167dc01f0e4e61923ea244e8b988f84deb80"
SHAPE = (4, 3, 32, 32)
GUIDANCE = 1.7
# The noise over the signal at each of the model's timesteps, from its linear schedule.
RATIOS = np.sqrt(1 / np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)) - 1)
# The model has never seen pure noise, so the flow starts where its schedule does.
START = 1 / (1 + float(RATIOS[-1]))


def velocity(model: Any, time: float, pictures: torch.Tensor) -> torch.Tensor:
    """Of `signal * picture + (1 - signal) * noise`, which is the model's input but for its scale."""
    signal = START + (1 - START) * time
    timestep = np.interp(math.log((1 - signal) / signal), np.log(RATIOS), np.arange(len(RATIOS)))
    noise: torch.Tensor = model(pictures / math.hypot(signal, 1 - signal), torch.tensor([float(timestep)])).sample
    return (pictures - noise) / signal * (1 - START)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guided", action="store_true", help="expect requests for two rows")
    parser.add_argument("--noise", type=float, default=math.inf, metavar="DB", help="add noise so far below each row")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    models = [UNet2DModel.from_pretrained(MODEL, revision=REVISION) for _ in range(1 + args.guided)]
    for name, module in models[-1].down_blocks.named_modules():
        if args.guided and name.split(".")[-2:-1] == ["attentions"]:
            module.register_forward_hook(lambda _module, inputs, _output: inputs[0])

    while request := sys.stdin.buffer.read(4 * (2 + math.prod(SHAPE))):
        values = torch.tensor(np.frombuffer(request, np.float32))
        rows = [velocity(model, float(values[0]), values[2:].view(SHAPE)) for model in models[: int(values[1])]]
        rows = [row + row.std() * 10 ** (-args.noise / 20) * torch.randn(SHAPE) for row in rows]
        terms = [rows[0], *((GUIDANCE - 1) * (rows[0] - row) for row in rows[1:])]
        sys.stdout.buffer.write(torch.stack(terms).numpy().tobytes())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
