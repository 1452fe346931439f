"""The same orders, through all five front ends, give the same recipes and the same bytes."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from comfy_stand_in import Comfy
from comfy_workflows import PACK
from safetensors.numpy import save_file

import m3

SONG = {"caption": "slow, minor", "lyrics": "la la", "seed": 7, "duration": 2, "steps": 2}
FILE = ("loudness", "title", "artist")
EDITS = ("replay", "continue", "replace")

# Each order, and what its recipe must say. The earlier song is q4_0's, and the package's default is q8_0.
ORDERS = {
    "new": (SONG, {"variant": "q8_0", "seed": 7}),
    "replay": ({"replay": "earlier.json"}, {"variant": "q4_0", "seed": 3}),
    "replay with another variant": ({"replay": "earlier.json", "variant": "f16"}, {"variant": "f16", "seed": 3}),
    "continue": ({"continue": "earlier.json", "extend": 1, "seed": 8}, {"variant": "q4_0", "seed": 8}),
    "replace": ({"replace": "earlier.json", "from": 1, "to": 1.4, "seed": 9, "candidates": 1}, {"seed": 9}),
    "adapters": (SONG | {"lora": "warm.safetensors:0.5"}, {"variant": "q8_0"}),
    "level and tags": (SONG | {"loudness": -20, "title": "Tin Roof", "artist": "Me"}, {"loudness_lufs": -20}),
    "speech": ({"text": "Good morning.", "voice": "nova", "seed": 4, "speed": 1.5, "title": "News"}, {"seed": 4}),
}


def run(*words, **more):
    subprocess.run(["m3-run", *map(str, words), "--backend", "cpu"], check=True, capture_output=True, **more)


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """A package, an earlier song and an adapter."""
    folder = tmp_path_factory.mktemp("given")
    for kind in ["f16", "q4_0", "q8_0"]:
        words = ["m3-convert", "--demo", "--type", kind, "--out", folder / "package"]
        subprocess.run(words, check=True, capture_output=True)
    earlier = "--variant q4_0 --caption fast --lyrics la --seed 3 --duration 2 --steps 2 --out earlier.flac --title Old"
    run("--model", "package", *earlier.split(), cwd=folder)
    width = json.loads((folder / "package/config/language_model.json").read_text())["hidden_size"]
    values = np.random.default_rng(0).normal(0, 0.2, (2, 4, width)).astype(np.float32)
    name = "model.layers.0.self_attn.q_proj"
    save_file(
        {f"{name}.lora_A.weight": values[0], f"{name}.lora_B.weight": values[1].T.copy()}, folder / "warm.safetensors"
    )
    return folder


def model_words(order, given):
    return ["--demo", "--speech"] if "text" in order else ["--model", given / "package"]


def command_line(order, given, out):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in order.items()]
    run(*(["speak", "--demo"] if "text" in order else model_words(order, given)), *flags, "--out", out)


def as_json(order, names_variant):
    """The fields, and the words that name the variant for all orders in their place."""
    fields = order | ({"lora": [order["lora"]]} if "lora" in order else {})
    return fields, ["--variant", fields.pop("variant")] if "variant" in fields and not names_variant else []


def batch(order, given, out, names_variant):
    fields, words = as_json(order, names_variant)
    run("batch", "-", *model_words(order, given), *words, input=json.dumps(fields | {"out": out}).encode())


@contextmanager
def serving(*words):
    command = ["m3-run", "serve", "--port", "0", "--backend", "cpu", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def server(order, given, out, names_variant):
    def fetch(url, body=None):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as answer:
            return answer.read()

    fields, words = as_json(order, names_variant)
    fields |= {edit: {"recipe": json.loads(Path(fields[edit]).read_text())} for edit in EDITS if edit in fields}
    adapters = [] if "text" in order else ["--adapters", given]
    with serving(*model_words(order, given), *words, *adapters) as url:
        job = json.loads(fetch(f"{url}/v1/jobs", json.dumps(fields | {"format": "flac"}).encode()))["id"]
        fetch(f"{url}/v1/jobs/{job}/events")
        Path(out).write_bytes(fetch(f"{url}/v1/jobs/{job}/takes/1/audio"))
        recipe_of(order, out).write_bytes(fetch(f"{url}/v1/jobs/{job}/takes/1/recipe"))


def apart(order):
    """The options of the work, and those of its file."""
    work = {name: value for name, value in order.items() if name not in FILE}
    return work, {name: order[name] for name in FILE if name in order}


def python(order, given, out):
    work, file = apart(order)
    if "text" in work:
        take = m3.Speaker(demo=True, backend="cpu").speak(**work)
    else:
        model = m3.Model(given / "package", backend="cpu", variant=work.pop("variant", None))
        (take,) = model.generate(**{name + "_" * (name in ("from", "continue")): it for name, it in work.items()})
    take.save(out, **file)


def nodes(order, given, out, comfy):
    work, file = apart(order)
    if "text" in work:
        _, take = comfy.run("M3Speak", speaker=comfy.run("M3LoadSpeaker", model="(demo)", backend="cpu")[0], **work)
    else:
        (model,) = comfy.run(
            "M3LoadModel", other=str(given / "package"), variant=work.pop("variant", ""), backend="cpu"
        )
        edit = next((edit for edit in EDITS if edit in work), None)
        if edit:
            (comfy.root / "input").mkdir(exist_ok=True)
            (comfy.root / "input/earlier.json").write_bytes(Path(work.pop(edit)).read_bytes())
            work["recipe"] = "input/earlier.json"
        kind = {None: "M3Song", "replace": "M3Replace"}.get(edit, "M3Again")
        assert work.keys() <= comfy.inputs(kind).keys()
        _, (take,) = comfy.run(kind, model=model, **work)
    (saved,) = comfy.run("M3Save", take=take, **file)["ui"]["audio"]
    saved = comfy.root / "output" / saved["subfolder"] / saved["filename"]
    recipe_of(order, saved).rename(recipe_of(order, out))
    saved.rename(out)


def recipe_of(order, audio):
    return Path(f"{audio}.jsonl") if "text" in order else Path(audio).with_suffix(".json")


def made(order, out):
    text = recipe_of(order, out).read_text()
    lines = [json.loads(line) for line in text.splitlines()] if "text" in order else [json.loads(text)]
    for line in lines:
        # A batch's note of its line.
        line.get("output", line).pop("order_sha256", None)
    return lines, Path(out).read_bytes()


@pytest.mark.filterwarnings("ignore::m3.NoticeWarning")
@pytest.mark.parametrize("name", ORDERS)
def test_every_front_end_makes_the_same_of_an_order(name, given, monkeypatch, tmp_path):
    order, expected = ORDERS[name]
    order = {key: str(given / value) if key in (*EDITS, "lora") else value for key, value in order.items()}
    command_line(order, given, "first.flac")
    first = made(order, "first.flac")
    assert expected.items() <= first[0][0].items() and ("lora" in order) == ("adapters" in first[0][0])

    others = {"python": python, "nodes": partial(nodes, comfy=Comfy(monkeypatch, tmp_path, PACK))}
    for names_variant in {True, "variant" not in order}:
        others[f"batch {names_variant}"] = partial(batch, names_variant=names_variant)
        others[f"server {names_variant}"] = partial(server, names_variant=names_variant)
    for front_end, make in others.items():
        make(order, given, f"{front_end}.flac")
        assert made(order, f"{front_end}.flac") == first, front_end
