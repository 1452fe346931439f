#!/usr/bin/env python3
"""Tries the nodes with the demo models, in a ComfyUI that is running on this machine. Use ComfyUI's own Python.

It writes a toy checkpoint and adapter into ComfyUI's models folder, and leaves songs in its output folder, under m3-check.
For a released pack, put its folder under lib/ on the PYTHONPATH.
"""

import argparse
import asyncio
import io
import json
import sys
import uuid
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import av
import numpy as np

import m3

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python" / "tests"))
import comfy_files
from comfy_workflows import example

Prompt = dict[str, Any]
TEXT_FRAME = 3


@dataclass
class Run:
    """What the websocket said of one prompt."""

    outcome: str = ""
    bar: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    files: dict[str, list[dict[str, str]]] = field(default_factory=dict)


class Comfy:
    def __init__(
        self, http: aiohttp.ClientSession, socket: Any, client: str, nodes: dict[str, Any], models: Path
    ) -> None:
        self.http = http
        self.socket = socket
        self.client = client
        self.nodes = nodes
        self.models = models

    def example(self, name: str) -> Prompt:
        def inputs_of(kind: str) -> dict[str, Any]:
            return self.nodes[kind]["input"]["required"] | self.nodes[kind]["input"].get("optional", {})

        prompt: Prompt = example(name, inputs_of)
        inputs(prompt, "M3Save")["filename_prefix"] = f"m3-check/{self.client}"
        return prompt

    async def run(self, prompt: Prompt, outcome: str = "success", cancel_at: str | None = None) -> Run:
        await self.http.post("/prompt", json={"prompt": prompt, "client_id": self.client})
        run = Run()
        while not run.outcome:
            frame = (await self.socket.receive(timeout=600)).data
            if isinstance(frame, bytes):
                if int.from_bytes(frame[:4], "big") == TEXT_FRAME:
                    run.texts.append(frame[8 + int.from_bytes(frame[4:8], "big") :].decode())
                    if cancel_at and run.texts[-1].startswith(cancel_at):
                        cancel_at = None
                        await self.http.post("/interrupt")
                continue
            match json.loads(frame):
                case {"type": "progress", "data": data}:
                    run.bar.append(data["value"] / data["max"])
                case {"type": "m3.notice", "data": data}:
                    run.notices.append(data["message"])
                case {"type": "executed", "data": {"node": node, "output": {"audio": files}}}:
                    run.files.setdefault(prompt[node]["class_type"], []).extend(files)
                case {"type": "execution_success" | "execution_interrupted" | "execution_error" as kind, "data": data}:
                    run.outcome = f"{kind.removeprefix('execution_')} {data.get('exception_message', '')}"
        assert run.outcome.startswith(outcome), run.outcome
        return run

    async def assert_holds(self, file: dict[str, str], sound: m3.Take | m3.Speech) -> None:
        response = await self.http.get("/view", params=file)
        with av.open(io.BytesIO(await response.read()), "r") as container:
            frames = list(container.decode(audio=0))
        samples = np.concatenate([frame.to_ndarray().ravel() for frame in frames])
        assert frames[0].sample_rate == sound.sample_rate and len(samples) == sound.audio.size
        error = np.abs(samples / -float(np.iinfo(samples.dtype).min) - sound.audio.ravel()).max()
        # A 16-bit file, with any dither.
        assert error <= 2 / 32768 < np.abs(sound.audio).max() / 100, error


def inputs(prompt: Prompt, kind: str) -> dict[str, Any]:
    return next(step["inputs"] for step in prompt.values() if step["class_type"] == kind)


def song_of(model: m3.Model, prompt: Prompt, seed_offset: int = 0, lora: str | None = None) -> m3.Take:
    song = inputs(prompt, "M3Song")
    return model.generate(song["caption"], song["lyrics"], seed=song["seed"] + seed_offset, lora=lora)[0]


async def the_examples_give_the_librarys_samples(comfy: Comfy) -> None:
    model = m3.Model(demo=True)
    prompt = comfy.example("Song")
    run = await comfy.run(prompt)
    for kind in "PreviewAudio", "M3Save":
        await comfy.assert_holds(run.files[kind][0], song_of(model, prompt))

    prompt = comfy.example("Replace a section")
    span = inputs(prompt, "M3Replace")
    expected = model.generate(
        span["caption"], replace=song_of(model, prompt), from_=span["from"], to=span["to"], seed=span["seed"]
    )
    await comfy.assert_holds((await comfy.run(prompt)).files["M3Save"][0], expected[0])

    prompt = comfy.example("Speech")
    words = inputs(prompt, "M3Speak")
    speech = m3.Speaker(demo=True).speak(words["text"], voice=words["voice"], seed=words["seed"])
    await comfy.assert_holds((await comfy.run(prompt)).files["PreviewAudio"][0], speech)


async def the_bar_rises_to_its_end(comfy: Comfy) -> None:
    prompt = comfy.example("Song")
    # ComfyUI sends ten steps of a bar a second at most, so the song must take a while.
    inputs(prompt, "M3Song").update(min_duration=40, steps=200, preset="reference")
    bar = (await comfy.run(prompt)).bar
    assert len(bar) > 10 and bar == sorted(bar) and bar[-1] == 1, bar


async def each_take_is_a_file_and_nothing_is_made_twice(comfy: Comfy) -> None:
    prompt = comfy.example("Song")
    inputs(prompt, "M3Song")["takes"] = 2
    _, second = (await comfy.run(prompt)).files["PreviewAudio"]
    await comfy.assert_holds(second, song_of(m3.Model(demo=True), prompt, seed_offset=1))
    assert not (await comfy.run(prompt)).texts


async def a_saved_recipe_is_edited_and_a_clip_is_cloned(comfy: Comfy) -> None:
    file = (await comfy.run(comfy.example("Song"))).files["M3Save"][0]
    prompt = comfy.example("Replace a section")
    span = inputs(prompt, "M3Replace")
    span["recipe"] = f"output/m3-check/{Path(file['filename']).stem}.json"
    del span["take"]
    assert (await comfy.run(prompt)).files["M3Save"]

    prompt = comfy.example("Speech")
    prompt["99"] = {"class_type": "LoadAudio", "inputs": {"audio": f"m3-check/{file['filename']} [output]"}}
    inputs(prompt, "M3Speak")["voice_ref"] = ["99", 0]
    assert (await comfy.run(prompt)).files["M3Save"]


def song_with_an_adapter(comfy: Comfy) -> Prompt:
    prompt = comfy.example("Song")
    chosen = {"adapter": comfy_files.ADAPTER, "lm_strength": 0.5, "dit_strength": 1.5}
    prompt["99"] = {"class_type": "M3ChooseAdapter", "inputs": chosen}
    inputs(prompt, "M3Song")["lora"] = ["99", 0]
    return prompt


async def an_adapter_changes_the_song_as_in_the_library(comfy: Comfy) -> None:
    model = m3.Model(demo=True)
    prompt = song_with_an_adapter(comfy)
    expected = song_of(model, prompt, lora=f"{comfy.models / 'loras' / comfy_files.ADAPTER}:0.5:1.5")
    assert not np.array_equal(expected.audio, song_of(model, prompt).audio)
    await comfy.assert_holds((await comfy.run(prompt)).files["PreviewAudio"][0], expected)


async def cancelling_stops_a_song_and_the_next_one_works(comfy: Comfy) -> None:
    prompt = song_with_an_adapter(comfy)
    inputs(prompt, "M3Song").update(min_duration=360, steps=200)
    for stage in "Composing", "Rendering":
        run = await comfy.run(prompt, "interrupted", cancel_at=stage)
        assert max(run.bar) < 0.05 and not run.files and run.texts[-1] == "Stopped", run

    prompt = comfy.example("Song")
    inputs(prompt, "M3Song")["seed"] += 1
    await comfy.assert_holds((await comfy.run(prompt)).files["PreviewAudio"][0], song_of(m3.Model(demo=True), prompt))


async def free_unloads_the_model(comfy: Comfy) -> None:
    prompt = comfy.example("Song")

    async def has_to_load() -> bool:
        inputs(prompt, "M3Song")["seed"] += 1
        return "Loading" in (await comfy.run(prompt)).texts

    await has_to_load()
    assert not await has_to_load()
    await comfy.http.post("/free", json={"unload_models": True})
    # ComfyUI acts on the request when it is idle or has ended a prompt, so either song may be the one that loads.
    assert [await has_to_load(), await has_to_load()].count(True) == 1


async def notices_and_errors_arrive(comfy: Comfy) -> None:
    prompt = comfy.example("Song")
    inputs(prompt, "M3Song").update(lyrics="[verse] Paper boats", duration=1)
    inputs(prompt, "M3Save")["filename_prefix"] = "../m3-check"
    run = await comfy.run(prompt, "error")
    assert "outside the output folder" in run.outcome and any("a line of their own" in it for it in run.notices), run


async def comfy_files_are_converted_once(comfy: Comfy) -> None:
    files = dict(zip(("text_encoder", "diffusion_model", "vae"), comfy_files.NAMES.values(), strict=True))
    prompt = comfy.example("Song")
    inputs(prompt, "M3Song")["duration"] = 2
    loader = prompt[inputs(prompt, "M3Song")["model"][0]]
    hardware = {name: value for name, value in loader["inputs"].items() if name not in ("model", "other", "variant")}
    loader.update(class_type="M3LoadComfyFiles", inputs={**files, "type": "q8_0", **hardware})
    first = await comfy.run(prompt)
    assert "Converting" in first.texts

    loader["inputs"]["keep_loaded"] = False
    second = await comfy.run(prompt)
    assert second.files["M3Save"] and "Converting" not in second.texts


async def check(models: Path, port: int) -> None:
    comfy_files.write(models)
    comfy_files.write_adapter(models)
    client = uuid.uuid4().hex[:8]
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http,
        http.ws_connect("/ws", params={"clientId": client}) as socket,
    ):
        print("ComfyUI", (await (await http.get("/system_stats")).json())["system"]["comfyui_version"])
        comfy = Comfy(http, socket, client, await (await http.get("/object_info")).json(), models)
        # So that no output of an earlier check is cached.
        await http.post("/free", json={"free_memory": True})
        for step in (
            the_examples_give_the_librarys_samples,
            the_bar_rises_to_its_end,
            each_take_is_a_file_and_nothing_is_made_twice,
            a_saved_recipe_is_edited_and_a_clip_is_cloned,
            an_adapter_changes_the_song_as_in_the_library,
            cancelling_stops_a_song_and_the_next_one_works,
            free_unloads_the_model,
            notices_and_errors_arrive,
            comfy_files_are_converted_once,
        ):
            await step(comfy)
            print("ok:", step.__name__.replace("_", " "))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="ComfyUI's folder, which holds models")
    parser.add_argument("--port", type=int, default=8188, help="where ComfyUI listens on 127.0.0.1")
    warnings.simplefilter("ignore", m3.NoticeWarning)
    arguments = parser.parse_args()
    if not (arguments.folder / "models").is_dir():
        parser.error(f"{arguments.folder} has no folder named models")
    asyncio.run(check(arguments.folder / "models", arguments.port))
