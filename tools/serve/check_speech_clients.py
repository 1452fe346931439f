#!/usr/bin/env python3
"""Checks the speech server with what chat users run: OpenAI's Python and JavaScript clients, and the requests of Open
WebUI and SillyTavern. ffmpeg decodes every answer. Needs `ffmpeg`, `node` and `npm` on PATH.

The demo model hums over one low note for each voice, so that note tells whether the voice stays.

tools/serve/check_speech_clients.py target/debug
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import openai
import openapi_spec_validator
from demo_server import KEY, demo_server
from openapi_schema_validator import OAS31Validator

RATE = 24_000
FRAME = 960
OPENAI_JS = "openai@7.79.0"
SENTENCES = ["Good morning.", "The *harbour* is quiet today!", "Shall I read on?"]
CODECS = {"wav": "pcm_s16le", "pcm": "pcm_s16le", "m4a": "aac"} | {it: it for it in ("flac", "mp3", "opus", "aac")}


def decode(audio: bytes, kind: str = "wav") -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "audio")
        path.write_bytes(audio)
        bare = ["-f", "s16le", "-ar", str(RATE)] if kind == "pcm" else []
        command = ["ffmpeg", "-nostdin", "-xerror", *bare, "-i", str(path), "-ar", str(RATE), "-f", "f32le", "-"]
        done = subprocess.run(command, capture_output=True, check=True)
    assert f"Audio: {CODECS[kind]}" in done.stderr.decode(), done.stderr.decode()
    return np.frombuffer(done.stdout, "<f4")


def drone(samples: np.ndarray) -> int:
    """In Hz. A frame's bins are 25 Hz apart, as the drones are."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    return 25 * (4 + int(np.abs(np.fft.rfft(frames))[:, 4:10].mean(axis=0).argmax()))


def one_voice(answers: Iterable[bytes], kind: str = "wav") -> int:
    drones = [drone(decode(audio, kind)) for audio in answers]
    assert len(drones) == len(SENTENCES) and len(set(drones)) == 1, drones
    return drones[0]


def fetch(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as reply:
        return reply.read()


def check_python(url: str) -> dict[str, int]:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def say(text: str, **more: Any) -> bytes:
        return client.audio.speech.create(model="gpt-4o-mini-tts", input=text, instructions="Be warm.", **more).content

    voices = {
        name: one_voice(say(text, voice=name) for text in SENTENCES) for name in ["alloy", "nova", "default", "ann"]
    }
    assert len(set(voices.values())) > 1, voices
    # The server draws its seeds, so with no voice the note moves.
    assert len({drone(decode(fetch(f"{url}/v1/audio/speech", {"input": "Hello."}))) for _ in range(10)}) > 1

    same: dict[str, Any] = {"voice": "alloy", "extra_body": {"seed": 1}}
    plain, ratios = decode(say(SENTENCES[1], **same)), []
    for kind in CODECS:
        samples = decode(say(SENTENCES[1], response_format=kind, **same), kind)
        if kind == "aac":
            # ADTS cannot say what to trim.
            samples = samples[1024:][: len(plain)]
        assert len(samples) == len(plain), (kind, len(samples), len(plain))
        snr = 10 * np.log10(np.sum(plain**2) / (np.sum((samples - plain) ** 2) + 1e-12))
        assert snr > 20, f"{kind}: {snr:.1f} dB"
        ratios.append(f"{kind} {'exact' if snr > 100 else f'{snr:.0f} dB'}")
    for speed in [0.25, 1.5, 4.0]:
        samples = decode(say(SENTENCES[1], speed=speed, **same))
        assert len(samples) == round(len(plain) / speed) and drone(samples) == voices["alloy"], speed

    create = client.audio.speech.with_streaming_response.create
    with create(model="any", input=SENTENCES[1], response_format="pcm", stream_format="sse", **same) as stream:
        *deltas, done = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    assert np.array_equal(decode(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), "pcm"), plain)
    assert done["type"] == "speech.audio.done" and done["usage"]["output_tokens"] == len(plain) // FRAME + 7
    print(f"OpenAI's Python client {openai.__version__}: drones {voices}; against the WAV, {', '.join(ratios)}")
    return voices


def check_javascript(url: str, voices: dict[str, int]) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "m3-tools", OPENAI_JS)
    if not (cache / "node_modules/openai").exists():
        subprocess.run(
            ["npm", "install", "--silent", "--ignore-scripts", "--prefix", str(cache), OPENAI_JS], check=True
        )
    script = Path(__file__).with_name("speech_client.mjs").read_text()
    command = ["node", "--input-type=module", "--eval", script, f"{url}/v1", KEY, *SENTENCES]
    answers = json.loads(subprocess.run(command, cwd=cache, stdout=subprocess.PIPE, check=True).stdout)
    assert one_voice(map(base64.b64decode, answers), "opus") == voices["nova"]
    print(f"OpenAI's JavaScript client ({OPENAI_JS}): the same voice")


def check_chat_programs(url: str, voices: dict[str, int]) -> None:
    route = f"{url}/v1/audio/speech"
    # Open WebUI fills its menus from these two lists, and asks for no format.
    names = {voice["id"]: voice["name"] for voice in json.loads(fetch(f"{url}/v1/audio/voices"))["voices"]}
    model = json.loads(fetch(f"{url}/v1/audio/models"))["models"][0]["id"]
    assert next(iter(names)) == "Ann" and "alloy" in names
    assert (
        one_voice(fetch(route, {"input": text, "voice": "Ann", "model": model}) for text in SENTENCES) == voices["ann"]
    )

    tavern = {"model": "tts-1", "voice": "alloy", "response_format": "mp3", "speed": 1.05}
    assert one_voice((fetch(route, tavern | {"input": text}) for text in SENTENCES), "mp3") == voices["alloy"]
    print("Requests as Open WebUI and SillyTavern send them: the same voices")


def check_description(url: str) -> None:
    description = json.loads(fetch(f"{url}/openapi.json"))
    openapi_spec_validator.validate(description)
    for path in ["/v1/audio/voices", "/v1/audio/models", "/v1/models"]:
        schema = description["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        OAS31Validator(schema | {"components": description["components"]}).validate(json.loads(fetch(url + path)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(__file__).parents[2] / "tests/higgs/clips/aac.m4a", Path(scratch, "Ann.m4a"))
        options = ["--demo", "--voices", scratch, "--songs", scratch]
        with demo_server(Path(sys.argv[1]), options) as address:
            heard = check_python(address)
            check_javascript(address, heard)
            check_chat_programs(address, heard)
            check_description(address)
