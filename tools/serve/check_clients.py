#!/usr/bin/env python3
"""Checks the server with software that others wrote: OpenAI's client, an OpenAPI validator and Prometheus' parser.

tools/serve/check_clients.py target/debug
"""

import io
import json
import sys
import urllib.request
import wave
from pathlib import Path
from typing import Any

import numpy as np
import openai
import openapi_spec_validator
from demo_server import KEY, demo_server
from openapi_schema_validator import OAS31Validator
from prometheus_client.parser import text_string_to_metric_families

SONG: dict[str, Any] = {
    "model": "MiniMaxAI/MiniMax-Music3",
    "voice": "default",
    "input": "[Verse]\nPaper boats along the gutter",
    "instructions": "A music box, slow, in a major key",
    "response_format": "wav",
}


def samples(audio: bytes, rate: int) -> np.ndarray:
    with wave.open(io.BytesIO(audio)) as file:
        assert (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (rate, 2, 2)
        return np.frombuffer(file.readframes(len(audio) // 4), "<i2").reshape(-1, 2) / 32768


def check_openai(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == [SONG["model"]]

    answer = client.audio.speech.create(**SONG, extra_body={"seed": 42})
    song = samples(answer.content, 44100)
    assert answer.response.headers["X-Seed"] == "42"
    assert 5 < len(song) / 44100 < 30 and song.std() > 0.01, "the demo's songs are audible, and end by themselves"

    with client.audio.speech.with_streaming_response.create(**SONG, extra_body={"seed": 42, "stream": True}) as stream:
        assert np.array_equal(samples(b"".join(stream.iter_bytes()), 44100), song)

    # Against resampling by Fourier transform, on a whole number of seconds and away from their ends.
    lower = samples(client.audio.speech.create(**SONG, extra_body={"seed": 42, "sample_rate": 32000}).content, 32000)
    expected = np.fft.irfft(np.fft.rfft(song[: 4 * 44100], axis=0), 4 * 32000, axis=0) * 32000 / 44100
    middle = slice(32000, 3 * 32000)
    snr = 20 * np.log10(expected[middle].std() / (lower[middle] - expected[middle]).std())
    assert snr > 50, f"{snr:.1f} dB"

    for refused, error, words in [
        (lambda: client.audio.speech.create(**SONG, speed=2), openai.BadRequestError, "speed must be 1"),
        (lambda: client.with_options(api_key="wrong").models.list(), openai.AuthenticationError, "API key"),
    ]:
        try:
            refused()
        except error as raised:
            assert words in raised.message, raised.message
        else:
            raise AssertionError(f"nothing said: {words}")
    print(f"OpenAI client {openai.__version__}: a song of {len(song) / 44100:.1f} s; at 32 kHz, {snr:.0f} dB")


def check_descriptions(url: str) -> None:
    def fetch(path: str, body: object = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(url + path, data, {"Authorization": f"Bearer {KEY}"})
        ) as reply:
            return reply.read().decode()

    description = json.loads(fetch("/openapi.json"))
    openapi_spec_validator.validate(description)

    def check(method: str, path: str, answer: str) -> Any:
        success = next(iter(description["paths"][path][method]["responses"].values()))
        schema = success["content"]["application/json"]["schema"] | {"components": description["components"]}
        OAS31Validator(schema).validate(json.loads(answer))
        return json.loads(answer)

    text = {"caption": "fast", "lyrics": "la"}
    job = check("post", "/v1/jobs", fetch("/v1/jobs", text | {"preset": "draft"}))
    events = [line[5:] for line in fetch(f"/v1/jobs/{job['id']}/events").splitlines() if line.startswith("data:")]
    assert [check("get", "/v1/jobs/{id}", event) for event in events][-1]["status"] == "done"
    check("post", "/v1/prompt", fetch("/v1/prompt", text))
    for path in ["/v1/jobs", "/v1/models", "/health"]:
        check("get", path, fetch(path))

    families = text_string_to_metric_families(fetch("/metrics"))
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert values[("m3_jobs_accepted_total",)] == values["m3_jobs_ended_total", "done"] == 4, values
    print("The OpenAPI description is valid and fits the answers, and the metrics parse")


if __name__ == "__main__":
    with demo_server(Path(sys.argv[1])) as address:
        check_openai(address)
        check_descriptions(address)
