"""m3's seeded numbers, bit for bit: the weights of `convert/src/synthetic` and the draws of `kernels/src/random.rs`.

With these on both sides, a golden trace needs to hold neither weights nor noise.
"""

import math

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def words(*values: int) -> Words:
    return np.array(values, dtype=np.uint64)


def mix(value: Words) -> Words:
    """One step of SplitMix64."""
    value = value + GOLDEN_RATIO
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def centre_and_width(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    if name.endswith("weight_g"):
        gain = 0.1 if "conv_out" in name else 0.3 if "conv2" in name else 0.9
        return gain, gain / 2
    if name.endswith(("alpha", "layer_scale")) or ("norm" in name and name.endswith("weight")):
        return 1.0, 1.0
    if name.endswith("bias"):
        deviation = 0.05
    elif any(part in name for part in ("embed_tokens", "embedding", "time_proj", "logits")):
        deviation = 1.0
    else:
        gain = 3.0 if "head" in name else 0.3 if "acoustic" in name and "conv2" in name else 1.0
        deviation = gain / math.sqrt(math.prod(shape[1:]))
    return 0.0, deviation * math.sqrt(12)


def weight(seed: int, component: str, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    key = 0xCBF29CE484222325
    for byte in f"{seed}/{component}/{name}".encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    states = words(key) + np.arange(math.prod(shape), dtype=np.uint64) * GOLDEN_RATIO
    uniform = (mix(states) >> np.uint64(40)) / 2**24
    centre, width = centre_and_width(name, shape)
    return (centre + width * (uniform - 0.5)).astype(np.float32).reshape(shape)


def bits(seed: int, major: int, minor: int, count: int) -> Words:
    return mix(mix(mix(words(seed)) ^ words(major << 32 | minor)) ^ np.arange(count, dtype=np.uint64))


def gumbel(seed: int, step: int, codebook: int, codes: int) -> NDArray[np.float64]:
    uniform = ((bits(seed, step, codebook, codes) >> np.uint64(41)) + 0.5) / 2**23
    return -np.log(-np.log(uniform))


def normal(seed: int, stream: int, count: int) -> NDArray[np.float32]:
    drawn = bits(seed, stream, 2**32 - 1, count)
    radius, turn = ((half + 0.5) / 2**32 for half in (drawn >> np.uint64(32), drawn & np.uint64(2**32 - 1)))
    return (np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)).astype(np.float32)
