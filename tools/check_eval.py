#!/usr/bin/env python3
"""Hold `m3-run eval` and `m3-run calibrate` to NumPy's arithmetic on traces of the demo model."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from check_gguf import read_safetensors
from safetensors.numpy import load_file

SONG = ["--caption", "slow minor", "--instrumental", "--seed", "3", "--duration", "9", "--steps", "3"]


def head_figures(reference: np.ndarray, variant: np.ndarray) -> dict[str, float]:
    """From logits `[steps, codes]`."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (reference.astype(float), variant.astype(float)))
    kl = (np.exp(p) * (p - q)).sum(1)
    runs = kl[: len(kl) // 25 * 25].reshape(-1, 25).mean(1)
    best_p, best_q = (np.argsort(-x, axis=1, kind="stable")[:, :50] for x in (reference, variant))
    return {
        "kl": kl.mean(),
        "kl_standard_error": runs.std(ddof=1) / np.sqrt(len(runs)),
        "kl_p99": float(np.percentile(kl, 99, method="inverted_cdf")),
        "top50_overlap": float(np.mean([np.isin(a, b).mean() for a, b in zip(best_p, best_q, strict=True)])),
        "argmax_agreement": float(np.mean(best_p[:, 0] == best_q[:, 0])),
    }


def mel_powers(audio: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(audio, 2048)[::512] * np.hanning(2049)[:-1]
    mels = 2595 * np.log10(1 + np.fft.rfftfreq(2048, 1 / 44100) / 700)
    edges = np.linspace(0, mels[-1], 82)
    filters = np.array([np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(80)])
    return np.abs(np.fft.rfft(windows)) ** 2 @ filters.T


def mel_distance(reference: np.ndarray, variant: np.ndarray) -> float:
    first, second = mel_powers(reference), mel_powers(variant)
    floor = first.max() * 1e-8
    return float(np.abs(10 * np.log10(np.maximum(first, floor) / np.maximum(second, floor))).mean())


def snr(reference: np.ndarray, variant: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(reference**2) / np.sum((reference - variant) ** 2)))


def first_layer_importance(trace: dict[str, np.ndarray]) -> np.ndarray:
    """The second moments of what the first layer's norm gives, over both prompts and both rows of each fed-back step."""
    demo = Path(__file__).parent.parent / "demo"
    lm = read_safetensors(demo / "language_model/model.safetensors")
    residual = read_safetensors(demo / "rvq_depth_decoder/diffusion_pytorch_model.safetensors")[
        "audio_embeddings.weight"
    ]
    embedding, codes = lm["model.embed_tokens.weight"], trace["codes"][:-1]
    semantic = embedding[-(trace["semantic_logits"].shape[2] - 1) :][codes[:, 0]]
    tables = np.split(residual, codes.shape[1] - 1)
    fed_back = (semantic + sum(table[column] for table, column in zip(tables, codes.T[1:], strict=True))) / 2
    x = np.concatenate([*embedding[trace["prompt_ids"]], fed_back, fed_back])
    normed = x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 1e-6) * lm["model.layers.0.input_layernorm.weight"]
    moments: np.ndarray = (normed.T @ normed / len(normed))[np.tril_indices(normed.shape[1])]
    return moments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds m3-convert and m3-run")
    programs = parser.parse_args().programs.resolve()
    with tempfile.TemporaryDirectory() as folder:

        def run(program: str, *words: str) -> bytes:
            where = ["--out", "package"] if program == "m3-convert" else ["--model", "package", "--backend", "cpu"]
            command = [str(programs / program), *words, *where]
            return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout

        for dtype in ("f32", "q4_0"):
            run("m3-convert", "--demo", "--type", dtype)
        run("m3-run", *SONG, "--variant", "f32", "--trace", "a", "--out", "a.wav")
        run("m3-run", *SONG, "--variant", "q4_0", "--trace", "b", "--force", "a", "--out", "b.wav")
        ours = json.loads(run("m3-run", "eval", "--reference=f32", "--variant=q4_0", "--json", "--recipe=a.json"))
        run("m3-run", "calibrate", "--variant=f32", "--steps=1", "--out=importance", "--recipe=a.json")
        a, b, importance = (load_file(Path(folder, name)) for name in ("a", "b", "importance"))

    heads = {"semantic": (ours["semantic"], a["semantic_logits"][:, 0], b["semantic_logits"][:, 0])}
    for index, figures in enumerate(ours["depth"]):
        heads[f"depth {index + 1}"] = (figures, a["depth_logits"][:, index, 0], b["depth_logits"][:, index, 0])
    pairs: dict[str, tuple[Any, Any]] = {}
    for name, (figures, first, second) in heads.items():
        pairs |= {f"{name} {key}": (figures[key], value) for key, value in head_figures(first, second).items()}
    first, second = (np.concatenate([t[k].ravel() for k in sorted(t) if k.startswith("latents")]) for t in (a, b))
    pairs["latent SNR"] = (ours["latent_snr_db"], snr(first, second))
    pairs["log-mel"] = (
        ours["log_mel_db"],
        np.mean([mel_distance(*x) for x in zip(a["audio"], b["audio"], strict=True)]),
    )
    pairs["waveform SNR"] = (ours["waveform_snr_db"], snr(a["audio"], b["audio"]))
    inputs = ",".join(f"language_model/model.layers.0.self_attn.{part}_proj.weight" for part in "qkv")
    # Some products nearly cancel, so all are compared on the scale of a square.
    expected = first_layer_importance(a)
    pairs["importance"] = (importance[inputs] + expected.max(), expected + expected.max())

    wrong = [f"{name}: {pair}" for name, pair in pairs.items() if not np.allclose(*pair, rtol=1e-3, atol=1e-12)]
    print(f"{len(pairs) - len(wrong)} of {len(pairs)} figures agree with NumPy")
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()
