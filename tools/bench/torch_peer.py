"""diffusers' networks as peers. Prints the seconds of one DiT step (both guidance rows) or of one decode."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import diffusers
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

WINDOW_LATENTS = 689
VOCODER_LATENTS = 172


def dit(layers: int, engine: str) -> Callable[[], object]:
    """Both int8 engines quantize activations as they come, with one scale for a whole tensor."""
    dtype = torch.bfloat16 if engine == "bf16" else torch.float32
    model = diffusers.MiniMaxMusic3Transformer1DModel(num_layers=layers).eval().to(dtype)
    noise, condition = torch.randn(1, 128, WINDOW_LATENTS), torch.randn(1, WINDOW_LATENTS, 2048)
    # One row after the other, as the pipeline's guider runs them.
    rows = [(noise.to(dtype), torch.tensor([0.5], dtype=dtype), row.to(dtype)) for row in (condition, 0 * condition)]
    if engine == "onnx-int8":
        session = in_onnx_runtime(model, rows[0])
        names = [given.name for given in session.get_inputs()]
        return lambda: [session.run(None, dict(zip(names, (it.numpy() for it in row), strict=True))) for row in rows]
    if engine == "int8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    return lambda: [model(*row) for row in rows]


def in_onnx_runtime(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        floats, codes = Path(folder, "f32.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, inputs, floats, dynamo=True, verbose=False)
        quantize_dynamic(floats, codes, op_types_to_quantize=["MatMul"], use_external_data_format=True)
        return onnxruntime.InferenceSession(codes, options)


def vocoder() -> Callable[[], object]:
    model = diffusers.MiniMaxMusic3Vocoder().eval()
    return lambda: model(torch.randn(1, 128, VOCODER_LATENTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["dit", "vocoder"])
    parser.add_argument("threads", type=int)
    parser.add_argument("layers", type=int)
    parser.add_argument("engine", choices=["f32", "bf16", "int8", "onnx-int8"], nargs="?", default="f32")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(args.threads)
    work = dit(args.layers, args.engine) if args.part == "dit" else vocoder()
    with torch.inference_mode():
        work()
        start = time.perf_counter()
        work()
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
