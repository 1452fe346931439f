"""The music box that the demo model learns: its songs as codes, as latents and as sound.

Every pitch is a multiple of the latent rate, 44100 / 512 Hz, so each of them repeats exactly once a latent. A latent is
then just the loudness of each pitch, on each side. The multiples make a justly tuned F major and A minor.

A frame's four codes say all that is sounding, and all that the next frame depends on.
"""

import random
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

HOP = 512
PITCHES = [3, 4, 5, 6, 8, 9, 10, 12, 15, 16, 18, 20, 24, 30, 32, 36]
MELODY = [10, 12, 15, 16, 18, 20, 24]
REST = len(MELODY)
NOTES = len(MELODY) + 1

# A chord's bass, and the three notes of its inner voice.
F, C, A_MINOR = (4, [8, 10, 12]), (3, [9, 12, 15]), (5, [10, 12, 15])
BARS = {
    "major": [F, F, C, F, F, C, C, F] * 2 + [F],
    "minor": [A_MINOR, A_MINOR, F, A_MINOR, A_MINOR, C, A_MINOR, A_MINOR] * 2 + [A_MINOR],
}
LAST_BAR = 16
BEATS = 4
BEAT_FRAMES = {"slow": 10, "fast": 5}
# A slow song starts halfway, so that both last about 14 s.
FIRST_BAR = {"slow": 8, "fast": 0}

SEMANTIC_CODES = NOTES * sum(BEAT_FRAMES.values())
RESIDUAL_CODES = 40
CODEBOOKS = 4

# Latents are loud beside the unit noise that the DiT starts from, so that what it leaves of that noise is quiet.
LATENT_SCALE = 8.0
PEAK = 0.3


@dataclass
class Song:
    codes: NDArray[np.int64]  # [frames, CODEBOOKS]
    latents: NDArray[np.float32]  # [frames, 2 * len(PITCHES)]: one for each frame, left side first


def next_note(rng: random.Random, last: int, bar: int, beat: int, chord: tuple[int, list[int]]) -> int:
    """A walk that prefers small steps, lands on the chord on strong beats, and ends on the tonic."""
    bass, inner = chord
    if bar == LAST_BAR:
        return MELODY.index(4 * bass) if beat == 0 else REST
    if beat % 2 and last != REST and rng.random() < 0.15:
        return REST
    weights = []
    for note, pitch in enumerate(MELODY):
        in_chord = pitch in inner or pitch / 2 in inner
        nearness = 1.0 if last == REST else 0.15 if note == last else 0.5 ** abs(note - last)
        weights.append(nearness * (1.0 if in_chord else 0.4 * (beat % 2)))
    return rng.choices(range(len(MELODY)), weights)[0]


def compose(rng: random.Random, tempo: str, mode: str) -> Song:
    ticks = BEAT_FRAMES[tempo]
    beats = [(bar, beat) for bar in range(FIRST_BAR[tempo], LAST_BAR + 1) for beat in range(BEATS)]
    loudness = np.zeros((len(beats) * ticks, 2, len(PITCHES)), np.float32)

    def strike(start: int, length: int, pitch: int, level: float, pan: float) -> None:
        age = np.arange(length * ticks)[: len(loudness) - start] / (length * ticks)
        ring = level * np.exp(-1.5 * age) * (1 - age**3)
        for partial, share in [(pitch, 1.0), (2 * pitch, 0.2)]:
            if partial in PITCHES:
                loudness[start : start + len(age), :, PITCHES.index(partial)] += np.outer(share * ring, [1 - pan, pan])

    codes: list[list[int]] = []
    last = REST
    for bar, beat in beats:
        chord = bass, inner = BARS[mode][bar]
        note, voice = next_note(rng, last, bar, beat, chord), rng.randrange(len(inner))
        if note != REST:
            strike(len(codes), 2, MELODY[note], 1.6, 0.6)
        if beat == 0:
            strike(len(codes), BEATS, bass, 1.4, 0.5)
        if bar < LAST_BAR:
            strike(len(codes), 1, inner[voice], 0.7, 0.3)
        first_tick = 0 if tempo == "slow" else BEAT_FRAMES["slow"]
        place = (LAST_BAR + 1) * (mode == "minor") + bar
        codes += [[(first_tick + tick) * NOTES + note, place, voice, beat * NOTES + last] for tick in range(ticks)]
        last = note
    return Song(np.array(codes), LATENT_SCALE * loudness.reshape(len(loudness), -1))


def synthesise(latents: torch.Tensor) -> torch.Tensor:
    """From `[batch, 2 * len(PITCHES), latents]` to `[batch, 2, samples]`. Smoothing takes the clicks out."""
    batch, channels, length = latents.shape
    kernel = torch.tensor([1.0, 2.0, 1.0]).expand(channels, 1, 3) / 4
    smooth = torch.nn.functional.conv1d(latents, kernel, padding=1, groups=channels)
    loudness = torch.nn.functional.interpolate(smooth, scale_factor=HOP, mode="linear")
    phase = 2 * torch.pi * torch.outer(torch.tensor(PITCHES), torch.arange(HOP)) / HOP
    waves = torch.sin(phase + torch.arange(len(PITCHES))[:, None] ** 2).repeat(1, length)
    return (loudness.view(batch, 2, len(PITCHES), -1) * waves).sum(2) * (PEAK / LATENT_SCALE)
