#!/usr/bin/env python3
"""Draws the README's spectrogram from 16-bit WAV files, one above the other, titled with their recipes' captions."""

import argparse
import json
import wave
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("songs", type=Path, nargs="+")
    args = parser.parse_args()
    size = (10, 2.1 * len(args.songs))
    figure, axes = plt.subplots(len(args.songs), figsize=size, sharex=True, squeeze=False, layout="constrained")
    for axis, path in zip(axes[:, 0], args.songs, strict=True):
        with wave.open(str(path)) as file:
            audio = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, 2).mean(1) / 32768
        axis.specgram(audio, NFFT=2048, noverlap=1792, Fs=44100, cmap="magma", vmin=-80, vmax=-25)
        axis.set(ylim=(0, 3300), ylabel="Hz", facecolor="black")
        axis.set_title(json.loads(path.with_suffix(".json").read_text())["caption"], loc="left", fontsize=10)
    axes[-1, 0].set_xlabel("seconds")
    figure.savefig(args.picture, dpi=90)


if __name__ == "__main__":
    main()
