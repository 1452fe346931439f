#!/usr/bin/env python3
"""Hold m3-run's MP3, AAC and M4A against LAME and ffmpeg. Usage: check_lossy.py PROGRAMS_FOLDER"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

BEFORE_SECONDS = 0.015
MOST_EXTRA_NOISE_DB = 6
# The rate, the channels, and the kbit/s that m3 gives MP3 and AAC.
SIGNALS = [(44100, 2, 256, 256), (44100, 1, 128, 128), (24000, 1, 128, 96)]
ADTS_DELAY = 1024
BUTTERWORTH_QS = [0.518, 0.707, 1.932]


def run(*words: str | Path, given: bytes = b"") -> bytes:
    done = subprocess.run(words, input=given, capture_output=True, check=False)
    # ffmpeg goes on past a frame that it cannot decode, and only says so.
    assert done.returncode == 0 and not (words[0] == "ffmpeg" and done.stderr), done.stderr.decode()
    return done.stdout


def ffmpeg(*words: str | Path, given: bytes = b"") -> bytes:
    return run("ffmpeg", "-v", "error", "-y", *words, given=given)


def save(samples: Samples, rate: int, path: Path) -> None:
    raw = ["-f", "f32le", "-ar", str(rate), "-ac", str(samples.shape[1])]
    ffmpeg(*raw, "-i", "-", "-c:a", "pcm_f32le", path, given=samples.tobytes())


def decode(path: Path, channels: int) -> Samples:
    samples = np.frombuffer(ffmpeg("-i", path, "-f", "f32le", "-"), np.float32).reshape(-1, channels)
    return samples[ADTS_DELAY:] if path.suffix == ".aac" else samples


def drums(rate: int, channels: int) -> tuple[Samples, list[int]]:
    """Kicks, snares and blocks over a quiet chord, and where each begins. Little of them is above an encoder's cutoff."""
    random = np.random.default_rng(1)
    time = np.arange(6 * rate)[:, None] / rate
    song = 0.01 * (np.sin(2 * np.pi * 220 * time) + np.sin(2 * np.pi * (330 + 110 * np.arange(channels)) * time))
    age = time[: rate // 5]
    starts = [int(rate * (0.3 + 0.35 * number + random.uniform(0, 0.05))) for number in range(15)]
    for number, start in enumerate(starts):
        slope = 1 + (np.fft.rfftfreq(len(age), 1 / rate)[:, None] / 3000) ** 4
        noise = np.fft.irfft(np.fft.rfft(random.standard_normal((len(age), channels)), axis=0) / slope, axis=0)
        kick = 0.8 * np.sin(2 * np.pi * (55 * age + 3 * (1 - np.exp(-age / 0.03))))
        block = 0.3 * (np.sin(2 * np.pi * 900 * age) + np.sin(2 * np.pi * 3100 * age))
        song[start : start + len(age)] += [kick, 0.2 * noise / noise.std(), block][number % 3] * np.exp(-age / 0.03)
    return song.astype(np.float32), starts


def clicks(rate: int, channels: int, gaps: tuple[float, float], decay: float) -> tuple[Samples, list[int]]:
    """Bursts of noise out of digital silence, at irregular times, and where each begins."""
    random = np.random.default_rng(2)
    song = np.zeros((4 * rate, channels))
    fade = 0.25 * np.exp(-np.arange(rate // 5)[:, None] / rate / decay)
    times = 0.2 + np.cumsum(random.uniform(*gaps, 200))
    starts = [int(rate * time) for time in times[times < 3.8]]
    for start in starts:
        song[start : start + len(fade)] += fade * random.standard_normal((len(fade), channels))
    # LAME's own lowpass would ring before a brighter hit, and so excuse as much noise of ours. This one rings only after.
    lowpass = ",".join(f"lowpass={min(10000, 0.3 * rate)}:w={q}" for q in BUTTERWORTH_QS)
    raw = ["-f", "f64le", "-ar", str(rate), "-ac", str(channels)]
    heard = ffmpeg(*raw, "-i", "-", "-af", lowpass, "-f", "f32le", "-", given=song.tobytes())
    return np.frombuffer(heard, np.float32).reshape(-1, channels), starts


HITS: dict[str, Callable[[int, int], tuple[Samples, list[int]]]] = {
    "drums": drums,
    "castanets": partial(clicks, gaps=(0.1, 0.4), decay=0.002),
    "a roll": partial(clicks, gaps=(0.022, 0.04), decay=0.001),
}


def noise_before(path: Path, song: Samples, starts: list[int], rate: int) -> float:
    """In dBFS."""
    heard = decode(path, song.shape[1])[: len(song)]
    # LAME turns some files down a little, which is no noise.
    error = heard - song * np.sum(heard * song) / np.sum(song * song)
    span = round(BEFORE_SECONDS * rate)
    return float(10 * np.log10(np.mean([error[start - span : start] ** 2 for start in starts])))


def check_attacks(m3_run: Path, folder: Path) -> None:
    for name, (rate, channels, mp3_kbps, aac_kbps) in product(HITS, SIGNALS):
        song, starts = HITS[name](rate, channels)
        save(song, rate, folder / "hits.wav")
        for kind, codec, kbps in [("mp3", "libmp3lame", mp3_kbps), ("aac", "aac", aac_kbps), ("m4a", "aac", aac_kbps)]:
            ours, theirs = folder / f"ours.{kind}", folder / f"theirs.{kind}"
            run(m3_run, "export", folder / "hits.wav", "--overwrite", "--out", ours)
            ffmpeg("-i", folder / "hits.wav", "-c:a", codec, "-b:a", f"{kbps}k", theirs)
            own, other = (noise_before(path, song, starts, rate) for path in (ours, theirs))
            print(f"{name}, {kind}, {channels} x {rate} Hz: {own:.1f} dB before a hit, where {codec} has {other:.1f}")
            assert own <= other + MOST_EXTRA_NOISE_DB
            assert 8 * ours.stat().st_size / 1000 <= 1.02 * kbps * len(song) / rate


def check_lengths(m3_run: Path, folder: Path) -> None:
    """An M4A begins and ends on the very sample, by its header and when it is decoded."""
    for rate, channels, length in [(44100, 2, 44101), (24000, 1, 20 * 1024), (48000, 2, 700), (96000, 2, 30000)]:
        song, starts = drums(rate, channels)
        song = song[starts[2] :][:length]
        save(song, rate, folder / "cut.wav")
        out = folder / "cut.m4a"
        run(m3_run, "export", folder / "cut.wav", "--overwrite", "--sample-rate", str(rate), "--out", out)
        stream = json.loads(run("ffprobe", "-of", "json", "-show_streams", out))["streams"][0]
        heard = decode(out, channels)
        print(f"m4a, {channels} x {rate} Hz: {len(heard)} samples for {length}")
        assert (stream["start_pts"], stream["duration_ts"], len(heard)) == (0, length, length), stream
        # One sample of delay would leave a hundredth or more.
        assert np.sum((heard - song)[:500] ** 2) < 1e-3 * np.sum(song[:500] ** 2)


def main() -> None:
    m3_run = Path(sys.argv[1]).resolve() / "m3-run"
    with tempfile.TemporaryDirectory() as name:
        check_attacks(m3_run, Path(name))
        check_lengths(m3_run, Path(name))


if __name__ == "__main__":
    main()
