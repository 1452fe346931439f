"""Written by `M3_WRITE=1 cargo test keywords`, from the options' declarations."""

from typing import Literal, TypedDict


class LoadFields(TypedDict, total=False):
    backend: Literal["auto", "cpu", "cuda", "wgpu"] | None
    device: int | None
    dit_arithmetic: Literal["auto", "int8", "stored"] | None
    flow_device: int | None
    kv_type: Literal["f16", "q8_0"] | None
    memory_limit: int | str | None
    no_download: bool | None
    precision: Literal["fast", "exact"] | None
    threads: int | None
    variant: str | None


class SongFields(TypedDict, total=False):
    ar_guidance: float | None
    candidates: int | None
    dit_arithmetic: Literal["auto", "int8", "stored"] | None
    duration: float | str | None
    extend: float | str | None
    from_: float | str | None
    guidance: float | None
    hop_frames: int | None
    instrumental: bool | None
    kv_type: Literal["f16", "q8_0"] | None
    literal_lyrics: bool | None
    lrc: bool | None
    min_duration: float | str | None
    noise_seed: int | None
    prefix_frames: int | None
    preset: Literal["reference", "standard", "fast", "draft"] | None
    section: str | None
    seed: int | None
    shift: float | None
    step_tolerance: float | None
    steps: int | None
    takes: int | None
    to: float | str | None
    top_k: int | None
    uncond_interval: int | None


class SpeechFields(TypedDict, total=False):
    keep_voices: bool | None
    max_rows: int | None
    piece_size: int | None
    reference_text: str | None
    seed: int | None
    speed: float | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    voice: str | None


class FileFields(TypedDict, total=False):
    album: str | None
    artist: str | None
    loudness: float | None
    normalize: float | None
    sample_format: Literal["s16", "s24", "f32"] | None
    sample_rate: int | None
    tag: list[str] | None
    tags: bool | None
    title: str | None
    true_peak: float | None
