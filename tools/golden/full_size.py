#!/usr/bin/env python3
"""Compare m3 with diffusers on an NVIDIA card, with untrained weights of the released model's whole size.

Both make a short song from the same codes and noise, which must agree at every seam. Then each is timed on a longer one.
Needs tools/requirements.txt, a card of 48 GB, and 60 GB in the temporary folder.
"""

import argparse
import json
import lzma
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import make
import seeded
import torch
from safetensors.torch import load_file, save_file

SIDECARS = make.GOLDEN.parents[1] / "sidecars"
SHORT = make.Case(duration=2.0, steps=4)
SEAMS = ["semantic_logits", "depth_logits", "frame_hiddens", "latents.0", "audio"]
# The options of each run, and the dB that it must reach.
RUNS = {
    "--precision exact": 80,
    "--precision fast --step-tolerance 0": 40,
    "--dit-arithmetic int8 --step-tolerance 0": 25,
}


def full_pipeline(layers: int) -> Any:
    """Its weights are spread as the golden ones are, and are all values of bf16."""
    configs = {name: json.loads((SIDECARS / f"{name}.json").read_text()) for name in make.CLASSES}
    configs["language_model"] |= {"num_hidden_layers": layers, "layer_types": None}
    configs["transformer"] |= {"num_layers": layers}
    torch.manual_seed(0)
    with torch.device("cuda"):
        modules = {name: build(**configs[name]).eval() for name, build in make.CLASSES.items()}
    for module in modules.values():
        for name, tensor in module.state_dict().items():
            centre, width = seeded.centre_and_width(name, tuple(tensor.shape))
            tensor.copy_(tensor.uniform_(centre - width / 2, centre + width / 2).bfloat16())
    # So that the stop code is never among the likeliest.
    modules["language_model"].lm_head.weight.data[make.STOP] = 0
    return make.pipeline_of(modules)


def save_checkpoint(pipeline: Any, folder: Path) -> None:
    for name in make.CLASSES:
        module, stem = getattr(pipeline, name), "model" if name == "language_model" else "diffusion_pytorch_model"
        (folder / name).mkdir(parents=True)
        (module.config.save_pretrained if name == "language_model" else module.save_config)(folder / name)
        tensors = {key: tensor.bfloat16().contiguous() for key, tensor in module.state_dict().items()}
        save_file(tensors, folder / name / f"{stem}.safetensors")
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer.json").write_bytes(lzma.decompress((make.GOLDEN / "tokenizer.json.xz").read_bytes()))


def m3(program: Path, options: str, *more: object) -> None:
    subprocess.run([program, *options.split(), *map(str, more)], check=True, stdout=subprocess.DEVNULL)


def agrees(programs: Path, folder: Path, expected: dict[str, torch.Tensor]) -> bool:
    save_file({seam: tensor.contiguous() for seam, tensor in expected.items()}, folder / "reference")
    song = f"-q --backend cuda --variant bf16-slim --duration {SHORT.duration} --steps {SHORT.steps} --overwrite"
    files = ["--model", folder / "package", "--force", folder / "reference", "--trace", folder / "ours"]
    text = ["--caption", SHORT.caption, "--lyrics", SHORT.lyrics, "--out", folder / "short.wav"]
    is_near = True
    for options, needed in RUNS.items():
        m3(programs / "m3-run", f"{song} {options}", *files, *text)
        ours = load_file(folder / "ours")
        db = {seam: 20 * (expected[seam].norm() / (ours[seam] - expected[seam]).norm()).log10() for seam in SEAMS}
        print(f"{options}: {', '.join(f'{seam} {db[seam]:.1f}' for seam in SEAMS)} dB; {needed} are needed", flush=True)
        is_near &= all(value >= needed for value in db.values())
    return is_near


def race(programs: Path, folder: Path, pipeline: Any, seconds: float) -> None:
    """diffusers is warm and in bf16. m3's time is that of its whole command, with loading."""
    for name in make.CLASSES:
        getattr(pipeline, name).to(torch.bfloat16)
    for length in [0.2, seconds]:
        start = time.perf_counter()
        audio = pipeline(prompt=SHORT.caption, lyrics=SHORT.lyrics, audio_duration=length, output="audios")
    assert audio.shape[-1] > 0.95 * seconds * 44_100, "the song ended early"
    print(f"diffusers in bf16: {time.perf_counter() - start:.1f} s for {seconds:g} s", flush=True)
    text = ["--model", folder / "package", "--caption", SHORT.caption, "--lyrics", SHORT.lyrics]
    files = ["--out", folder / "long.wav", "--metrics", folder / "metrics.json"]
    for options in ["--variant bf16-slim --preset reference", "--variant q4_0-slim"]:
        song = f"-q --backend cuda --overwrite --duration {seconds} --min-duration {seconds - 0.1} {options}"
        start = time.perf_counter()
        m3(programs / "m3-run", song, *text, *files)
        print(f"m3 {options}: {time.perf_counter() - start:.1f} s", json.loads((folder / "metrics.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of m3-run and m3-convert")
    parser.add_argument("--layers", type=int, default=36, help="of the language model and of the DiT")
    parser.add_argument("--seconds", type=float, default=20, help="of the song that is timed")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    pipeline = full_pipeline(args.layers)
    expected = {seam: tensor.cpu() for seam, tensor in make.run(pipeline, SHORT).items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save_checkpoint(pipeline, folder / "checkpoint")
        m3(
            args.programs / "m3-convert",
            "--type bf16,q4_0 --slim-head --out",
            folder / "package",
            folder / "checkpoint",
        )
        is_near = agrees(args.programs, folder, expected)
        race(args.programs, folder, pipeline, args.seconds)
    sys.exit(not is_near)


if __name__ == "__main__":
    main()
