"""Run m3 and its CPU peers in turn, at the real shapes on the same threads, and print the ratios as Markdown.

Each figure is the median of several paired runs. Run it through tools/bench/run, with nothing else running.

llama.cpp runs a GGUF of Qwen3-8B's shape whose head is as short as m3's, and a step's time is the mean of 5 to 11 after
a warm-up. PyTorch runs diffusers' modules once after a warm-up, and ONNX Runtime runs their export. In int8 they take
one scale for a whole tensor of activations, where m3 takes one for each row. The whole song is m3's defaults
in q4_0 against diffusers' pipeline in f32, both loaded already. That needs 11 GB, and 1.1 GB more for each layer.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import llama_peer

PARTS = ["lm", "dit", "int8", "vocoder", "higgs", "song"]
QUANTIZED = ["q4_0", "q8_0", "q6_k", "q5_k", "q5_0", "q4_k"]
# How many times as fast as its peer m3 has to be.
DIT_TARGETS = {"q4_0": 1.25, "q8_0": 1.0, "f16": 0.9, "bf16": 0.9, "f32": 0.9}
INT8_PEERS = {"int8": "PyTorch int8", "onnx-int8": "ONNX Runtime int8", "bf16": "PyTorch bf16"}
AVX2 = {
    "M3_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
PROMPT_TOKENS, STEPS = 71, 10
# m3's first step also pays for the window's condition and for fresh buffers, where a peer is timed after a warm-up.
DIT_STEPS = 4


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        # For each row: m3's seconds, the peer's, and m3's share of the machine's limit, run by run.
        self.runs: dict[tuple[str, str, float], list[tuple[float, float, str, float]]] = defaultdict(list)
        self.limits: list[tuple[float, float]] = []
        self.device = ""

    def bench(self, type_name: str, *options: object) -> dict[str, Any]:
        common = ["bench", "--backend", "cpu", "--json", "--threads", self.args.threads, "--layers", self.args.layers]
        command = [str(word) for word in (self.args.m3_run, *common, "--type", type_name, *options)]
        results: dict[str, Any] = json.loads(llama_peer.output(command))
        self.device = results["device"]
        self.limits.append((results["limit_gb_per_s"], results["limit_gflop_per_s"]))
        return results

    def ours(self, part: str, type_name: str, *options: object) -> dict[str, Any]:
        results = self.bench(type_name, "--family" if part == "higgs" else "--only", part, *options)
        return {stage["name"]: stage for stage in results["stages"]}

    @staticmethod
    def seconds(script: str, *arguments: object) -> float:
        command = (sys.executable, Path(__file__).with_name(script), *arguments)
        return float(llama_peer.output([str(word) for word in command]))

    def torch(self, part: str, engine: str = "f32") -> float:
        return self.seconds("torch_peer.py", part, self.args.threads, self.args.layers, engine)

    def add(self, row: str, peer: str, target: float, stage: dict[str, Any], peer_seconds: float) -> None:
        rate = stage["gb_per_s" if stage["bound_by"] == "bandwidth" else "gflop_per_s"]
        self.runs[row, peer, target].append((stage["seconds"] / stage["count"], peer_seconds, stage["bound_by"], rate))
        print(row, *self.runs[row, peer, target][-1], file=sys.stderr)

    def language_model(self, type_name: str, program: Path, model: Path) -> None:
        headline = type_name == "q4_0"
        peer = llama_peer.measure(
            program, model, self.args.threads, PROMPT_TOKENS if headline else 2, STEPS, [2, 8][: 1 + headline]
        )
        # Only the headline type's prompt pass is compared, but m3's benchmark always has one.
        ours = self.ours("ar", type_name, "--duration", STEPS / 25 if headline else 0.16)
        self.add(f"LM step, {type_name}, two rows", "llama.cpp", 1.5 if headline else 1.0, ours["LM step"], peer["2"])
        if headline:
            self.add("Prompt token, q4_0", "llama.cpp", 1.3, ours["prompt token"], peer["prompt"])
            frame = ours["frame"]
            reading = frame["seconds"] / frame["count"] * frame["gb_per_s"] / self.limits[-1][0]
            self.add("Whole frame, q4_0", "reading its bytes", 0.7, frame, reading)
            eight = self.ours("ar", type_name, "--duration", 0.16, "--takes", 4)["LM step"]
            self.add("LM step, q4_0, eight rows", "llama.cpp", 1.3, eight, peer["8"])

    def speech(self, program: Path, model: Path) -> None:
        peer = llama_peer.measure(program, model, self.args.threads, 2, 16, [1])
        self.add("Higgs row, q8_0", "llama.cpp", 1.0, self.ours("higgs", "q8_0", "--duration", 0)["row"], peer["1"])

    def dit_step(self, type_name: str, arithmetic: str) -> dict[str, Any]:
        options = ["--duration", 8, "--steps", DIT_STEPS, "--dit-arithmetic", arithmetic]
        step: dict[str, Any] = self.ours("dit", type_name, *options)["DiT step"]
        return step

    def int8(self) -> None:
        row, ours, stored = "DiT step, int8", self.dit_step("q8_0", "int8"), self.dit_step("q8_0", "stored")
        self.add(row, "our q8_0", 1.4, ours, stored["seconds"] / stored["count"])
        for engine in self.args.int8_peers:
            self.add(row, INT8_PEERS[engine], 1.0, ours, self.torch("dit", engine))

    def dit(self, types: list[str]) -> None:
        peer = self.torch("dit")
        for type_name in types:
            ours = self.dit_step(type_name, "stored")
            self.add(f"DiT step, {type_name}, 689 latents", "PyTorch f32", DIT_TARGETS[type_name], ours, peer)

    def vocoder(self) -> None:
        peer = self.torch("vocoder")
        self.add(
            "Vocoder, 172 latents",
            "PyTorch f32",
            2.0,
            self.ours("vocoder", "f32", "--duration", 2)["vocoder window"],
            peer,
        )

    def song(self) -> None:
        peer = self.seconds("song_peer.py", self.args.threads, self.args.layers, self.args.song_seconds)
        ours = self.bench("q4_0", "--duration", self.args.song_seconds, "--steps", 30)
        row = f"Song of {self.args.song_seconds:g} s, with {ours['dit_work']:.2f} of the DiT's work"
        self.runs[row, "diffusers f32", 2.0].append((ours["wall_s"], peer, "both", 0.0))

    def report(self) -> bool:
        """Prints the table, and returns whether every target holds."""
        bandwidth, arithmetic = (statistics.median(limits) for limits in zip(*self.limits, strict=True))
        print(
            f"{self.device}, {self.args.layers} layers: reads {bandwidth:.1f} GB/s, f32 FMA peak {arithmetic:.0f} GFLOP/s\n"
        )
        print("| Stage | m3 | Peer | m3 is | Target | Of the machine's limit |\n|---|---|---|---|---|---|")
        holds = True
        for (row, peer, target), runs in self.runs.items():
            ours, theirs, rate = (statistics.median(float(run[index]) for run in runs) for index in (0, 1, 3))
            ratio = statistics.median(run[1] / run[0] for run in runs)
            shares = {
                "bandwidth": f"{rate / bandwidth:.0%} of bandwidth",
                "arithmetic": f"{rate / arithmetic:.0%} of f32 FMA",
            }
            limit = shares.get(runs[0][2], "")
            verdict = "" if ratio >= target else ", missed"
            print(
                f"| {row} | {1e3 * ours:,.0f} ms | {peer}, {1e3 * theirs:,.0f} ms | {ratio:.2f}x | {target}x{verdict} | {limit} |"
            )
            holds &= ratio >= target
        return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("m3_run", type=Path)
    parser.add_argument("cache", type=Path, help="a folder for the peers, with 8 GB free")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all, less the song if it would not fit")
    parser.add_argument("--types", nargs="+", default=list(dict.fromkeys([*QUANTIZED, *DIT_TARGETS])))
    parser.add_argument("--int8-peers", nargs="*", choices=INT8_PEERS, default=list(INT8_PEERS))
    parser.add_argument("--layers", type=int, default=36, help="fewer give the products' ratios sooner")
    parser.add_argument("--song-seconds", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="with SMT, give the physical cores")
    parser.add_argument("--avx2", action="store_true", help="hold all but ONNX Runtime to AVX2")
    args = parser.parse_args()
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    song_fits = memory_gb >= 11 + 1.1 * args.layers
    args.parts = args.parts or [part for part in PARTS if part != "song" or song_fits]
    if "song" in args.parts and not song_fits:
        parser.error("diffusers' whole pipeline would not fit in memory; give fewer --layers")
    os.environ.update(AVX2 if args.avx2 else {})

    comparison = Comparison(args)
    for type_name in (name for name in args.types if name in QUANTIZED and "lm" in args.parts):
        program = llama_peer.build(args.cache, args.avx2)
        with tempfile.TemporaryDirectory(dir=args.cache) as folder:
            llama_peer.write_model(Path(folder, "model.gguf"), type_name, args.layers)
            os.sync()
            for _ in range(args.rounds):
                comparison.language_model(type_name, program, Path(folder, "model.gguf"))
    if "higgs" in args.parts:
        program = llama_peer.build(args.cache, args.avx2)
        with tempfile.TemporaryDirectory(dir=args.cache) as folder:
            llama_peer.write_model(Path(folder, "model.gguf"), "q8_0", args.layers, llama_peer.HIGGS)
            os.sync()
            for _ in range(args.rounds):
                comparison.speech(program, Path(folder, "model.gguf"))
    for _ in range(args.rounds):
        if "dit" in args.parts:
            comparison.dit([name for name in args.types if name in DIT_TARGETS])
        if "int8" in args.parts:
            comparison.int8()
        if "vocoder" in args.parts:
            comparison.vocoder()
        if "song" in args.parts:
            comparison.song()
    if not comparison.runs:
        parser.error("none of those --types is compared in those --parts")
    sys.exit(0 if comparison.report() else 1)


if __name__ == "__main__":
    main()
