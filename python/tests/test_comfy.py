"""The ComfyUI nodes, in a stand-in for ComfyUI. `tools/check_comfy.py` tries them in a real one."""

import gc
import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import warnings
import weakref

import comfy_files
import numpy as np
import pytest
from comfy_hub import Hub
from comfy_stand_in import Comfy, Interrupted, Tensor
from comfy_workflows import PACK, example

import m3

SHORT = {"caption": "slow, minor", "seed": 7, "duration": 2}


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    return lambda: Comfy(monkeypatch, tmp_path, PACK)


@pytest.fixture
def comfy(start):
    return start()


@pytest.fixture
def model(comfy):
    return comfy.run("M3LoadModel", model="(demo)", backend="cpu")[0]


@pytest.fixture
def speaker(comfy):
    return comfy.run("M3LoadSpeaker", model="(demo)", backend="cpu")[0]


@pytest.fixture(scope="module")
def demo():
    return m3.Model(demo=True, backend="cpu")


@pytest.fixture
def conversions(monkeypatch):
    """The keywords of each call of `m3.convert`."""
    calls, convert = [], m3.convert
    monkeypatch.setattr(
        m3, "convert", lambda *sources, **options: (calls.append(options), convert(*sources, **options))
    )
    return calls


def assert_holds(audio, sound):
    expected = sound.audio.T[np.newaxis] if isinstance(sound, m3.Take) else sound.audio[np.newaxis, np.newaxis]
    assert expected.any() and audio["sample_rate"] == sound.sample_rate
    np.testing.assert_array_equal(audio["waveform"].numpy(), expected, strict=True)


def sing(comfy, model, **given):
    (audio,), (take,) = comfy.run("M3Song", model=model, **SHORT | given)
    assert_holds(audio, take)
    return take


def has_to_load(comfy, model):
    """Whether the model's next song begins by loading its weights."""
    comfy.texts.clear()
    sing(comfy, model, duration=0.4, steps=1)
    return "Loading" in comfy.texts


def test_a_song_of_open_length_is_bounded_by_memory_and_starts(comfy, monkeypatch):
    load = m3.Model.__init__
    monkeypatch.setattr(m3.Model, "__init__", lambda *given, **named: load(*given, **named, memory_limit="100MiB"))
    (model,) = comfy.run("M3LoadModel", model="(demo)", backend="cpu")
    comfy.cancel_at = "Composing"
    with pytest.raises(Interrupted):
        comfy.run("M3Song", model=model, caption="slow", takes=16)
    assert "memory holds" in str(comfy.notices)


def test_the_installer_writes_a_folder_that_comfy_loads(tmp_path, monkeypatch):
    command = [sys.executable, "-m", "m3.comfy", tmp_path]
    refused = subprocess.run(command, cwd=PACK.parents[2], capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "custom_nodes" in refused.stderr and not any(tmp_path.iterdir())

    (tmp_path / "custom_nodes").mkdir()
    pack = tmp_path / "custom_nodes" / "ComfyUI-m3"
    subprocess.run(command, cwd=PACK.parents[2], check=True)
    (pack / "lib" / "of-a-release").mkdir(parents=True)
    subprocess.run(command, cwd=PACK.parents[2], check=True)
    assert (pack / "pyproject.toml").is_file() and not (pack / "lib").exists()
    assert "M3Song" in Comfy(monkeypatch, tmp_path, pack).nodes
    assert (pack / "example_workflows" / "Song.json").is_file() and (pack / "web" / "notices.js").is_file()


def test_the_pack_has_our_version_and_asks_an_index_only_for_numpy():
    project = pytest.importorskip("tomllib").loads((PACK / "pyproject.toml").read_text())["project"]
    lines = re.findall(r"^[^#\n].*", (PACK / "requirements.txt").read_text(), re.MULTILINE)
    assert project["version"] == m3.__version__
    assert project["dependencies"] == lines == ["numpy>=1.23"]


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_pack_takes_its_own_m3_and_never_another_projects(tmp_path, is_imported):
    pack = shutil.copytree(PACK, tmp_path / "pack")
    system = sysconfig.get_platform() if sys.platform == "win32" else f"{sys.platform}-{platform.machine().lower()}"
    carried = pack / "lib" / system / "m3"
    (carried / "comfy").mkdir(parents=True)
    (carried / "__init__.py").touch()
    (carried / "comfy" / "nodes.py").write_text("NODE_CLASS_MAPPINGS = NODE_DISPLAY_NAME_MAPPINGS = {}; print('ours')")
    (tmp_path / "m3.py").touch()
    script = f"import runpy{', m3' * is_imported}; runpy.run_path('pack/__init__.py')"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    if is_imported:
        assert "Another project's module has taken the name m3" in ran.stderr and "m3.py" in ran.stderr
    else:
        assert ran.stdout == "ours\n", ran.stderr


def test_without_the_package_the_folder_names_the_python_to_install_it_in(monkeypatch):
    monkeypatch.delitem(sys.modules, "m3.comfy.nodes", raising=False)
    monkeypatch.delitem(sys.modules, "m3.comfy", raising=False)
    monkeypatch.setattr(m3, "__path__", [])
    with pytest.raises(ImportError, match="lacks m3") as raised:
        runpy.run_path(str(PACK / "__init__.py"))
    assert sys.executable in str(raised.value)


@pytest.mark.parametrize("name", ["Song", "Replace a section", "Speech"])
def test_each_example_saves_audio_and_a_recipe(comfy, name):
    prompt = example(name, lambda kind: comfy.inputs(kind) if kind.startswith("M3") else {})
    for step in prompt.values():
        if step["class_type"] == "M3Song":
            step["inputs"]["steps"] = 1
    saved = [result["ui"]["audio"][0] for result in comfy.queue(prompt).values() if isinstance(result, dict)]
    assert saved
    for file in saved:
        path = comfy.root / file["type"] / file["subfolder"] / file["filename"]
        assert path.read_bytes().startswith(b"fLaC") and path.stat().st_size > 10_000
        assert any(path.parent.glob(f"{path.stem}*.json*"))


def test_the_default_widgets_make_the_librarys_default_song(comfy, model, demo):
    take = sing(comfy, model)
    assert take.recipe == demo.generate(instrumental=True, **SHORT)[0].recipe


def test_the_bar_only_rises_when_the_length_is_open(comfy, model):
    assert sing(comfy, model, duration=0, steps=1).recipe["stop_reason"] == "end"
    assert len(comfy.bar) > 5 and comfy.bar == sorted(set(comfy.bar)) and comfy.bar[-1] == 1
    assert comfy.texts[-2].startswith("Rendering") and comfy.texts[-1] == "Done"


def test_every_widget_reaches_the_song(comfy, model, demo):
    options = {"lyrics": "[verse]\nla", "min_duration": 1, "preset": "draft", "steps": 3, "top_k": 9}
    options |= {"guidance": 2.5, "ar_guidance": 2.0}
    assert sing(comfy, model, **options).recipe == demo.generate(**SHORT, **options)[0].recipe


def test_chosen_adapters_add_up_with_their_own_strengths(comfy, model, demo):
    first, second = (comfy_files.write_adapter(comfy.root / "models", f"{n}.safetensors", n) for n in (1, 2))
    (lora,) = comfy.run("M3ChooseAdapter", adapter=first.name, lm_strength=0.5, dit_strength=2)
    (lora,) = comfy.run("M3ChooseAdapter", adapter=second.name, lora=lora)
    take = sing(comfy, model, lora=lora)
    expected = demo.generate(instrumental=True, lora=[f"{first}:0.5:2", second], **SHORT)[0]
    np.testing.assert_array_equal(take.audio, expected.audio)
    assert not np.array_equal(take.audio, sing(comfy, model).audio)
    assert sing(comfy, model, lora=f' "{first}":0.5:2 \n\n{second}\n').recipe == take.recipe

    before = comfy.fingerprint("M3ChooseAdapter")
    comfy_files.write_adapter(comfy.root / "models", first.name, seed=3)
    assert comfy.fingerprint("M3ChooseAdapter") != before
    assert not np.array_equal(take.audio, sing(comfy, model, lora=lora).audio)


@pytest.mark.parametrize("kind, given", [("M3Again", {}), ("M3Again", {"extend": 1}), ("M3Replace", {"to": 1})])
def test_an_edit_keeps_the_songs_adapter_unless_it_is_given_another(comfy, model, kind, given):
    first, second = (comfy_files.write_adapter(comfy.root / "models", f"{n}.safetensors", n) for n in (1, 2))
    take = sing(comfy, model, lora=str(first), steps=1)
    for lora, used in ("", first), (str(second), second):
        _, (edit,) = comfy.run(kind, model=model, take=take, lora=lora, **given)
        assert [adapter["path"] for adapter in edit.recipe["adapters"]] == [used.name]


def test_another_models_adapter_is_refused_by_name(comfy, model):
    factors = {f"unet.mid.lora_{factor}.weight": ("F32", [1, 1], b"\0\0\0@") for factor in "AB"}
    comfy_files.save(comfy.root / "models" / "loras" / "images.safetensors", factors)
    with pytest.raises(m3.Error, match="images.safetensors"):
        sing(comfy, model, lora=comfy.run("M3ChooseAdapter")[0])


def test_takes_keep_their_own_lengths(comfy, model, demo):
    options = {"caption": "music box", "seed": 3, "takes": 2, "steps": 1}
    audio, takes = comfy.run("M3Song", model=model, **options)
    assert comfy.nodes["M3Song"].OUTPUT_IS_LIST == (True, True)
    assert len({take.seconds for take in takes}) > 1
    for ours, expected in zip(audio, demo.generate(instrumental=True, **options), strict=True):
        assert_holds(ours, expected)


def test_changing_the_audio_in_place_leaves_the_take_alone(comfy, speaker):
    audio, speech = comfy.run("M3Speak", speaker=speaker, text="Hello.")
    audio["waveform"].numpy()[:] = 0
    assert speech.audio.any()


def test_a_section_is_replaced_from_a_take_or_from_its_saved_recipe(comfy, model, demo):
    take = sing(comfy, model)
    span = {"to": 1.2, "seed": 3, "candidates": 2}
    expected = demo.generate("fast", replace=take, from_=0.4, **span)[0]
    assert not np.array_equal(expected.audio, take.audio)
    span |= {"from": 0.4, "caption": "fast", "model": model}
    assert_holds(comfy.run("M3Replace", take=take, **span)[0][0], expected)

    comfy.run("M3Save", take=take)
    (comfy.root / "output" / "workflow.json").write_text("{}")
    recipe = "output/audio/m3_00001_.json"
    assert comfy.options("M3Replace", "recipe") == ["(the connected take)", recipe]
    assert_holds(comfy.run("M3Replace", recipe=recipe, **span)[0][0], expected)

    before = comfy.fingerprint("M3Replace", recipe=recipe)
    os.utime(comfy.root / recipe, (1, 1))
    assert comfy.fingerprint("M3Replace", recipe=recipe) != before


def test_replacing_needs_exactly_one_song(comfy, model, speaker):
    take = sing(comfy, model)
    comfy.run("M3Save", take=take)
    for given in {}, {"take": take, "recipe": "output/audio/m3_00001_.json"}:
        with pytest.raises(m3.InvalidError, match="either connect a take"):
            comfy.run("M3Replace", model=model, **given)
    with pytest.raises(m3.InvalidError, match="is speech"):
        comfy.run("M3Replace", model=model, take=comfy.run("M3Speak", speaker=speaker, text="Hello.")[1])
    # A name that comes over a link is not checked against the list.
    with pytest.raises(m3.NotFoundError, match="not a recipe in"):
        comfy.nodes["M3Replace"].IS_CHANGED(recipe="output/../output/audio/m3_00001_.json")


def test_saving_numbers_the_files_and_passes_on_the_options(comfy, model):
    take = sing(comfy, model)
    options = {"loudness": -20, "title": "Tin Roof", "artist": "Nobody"}
    for name in "a_00001_.wav", "a_00002_.wav":
        shown = comfy.run("M3Save", take=take, filename_prefix="new/a", format="wav", **options)
        assert shown == {"ui": {"audio": [{"filename": name, "subfolder": "new", "type": "output"}]}}
    expected = take.save(comfy.root / "expected.wav", **options)
    assert (comfy.root / "output" / "new" / name).read_bytes() == expected.read_bytes()


def test_speech_takes_a_stock_voice_or_a_clip(comfy, speaker):
    direct = m3.Speaker(demo=True, backend="cpu")
    words = {"text": "Good morning.", "seed": 4}
    assert_holds(comfy.run("M3Speak", speaker=speaker, **words)[0], direct.speak(**words))

    stock = {**words, "voice": "nova", "speed": 1.5, "temperature": 0.5}
    audio, speech = comfy.run("M3Speak", speaker=speaker, **stock)
    assert_holds(audio, direct.speak(**stock))

    stereo = np.stack([speech.audio, speech.audio / 2])
    clip = {"waveform": Tensor(stereo[np.newaxis]), "sample_rate": 22050}
    audio, _ = comfy.run("M3Speak", speaker=speaker, voice="nova", voice_ref=clip, reference_text="Hi.", **words)
    assert_holds(audio, direct.speak(voice_ref=(stereo.T, 22050), reference_text="Hi.", **words))


def test_the_stock_voices_are_the_librarys(comfy, speaker):
    with pytest.raises(m3.Error) as raised:
        speaker.model.speak("Hello.", voice="nobody")
    assert all(name in str(raised.value) for name in comfy.options("M3Speak", "voice")[1:])


def test_notices_are_shown_every_time(comfy, model):
    warnings.simplefilter("ignore")
    for _ in range(2):
        comfy.notices.clear()
        sing(comfy, model, lyrics="[verse] Paper boats")
        assert any("a line of their own" in notice for notice in comfy.notices), comfy.notices


@pytest.mark.parametrize("stage", ["Composing", "Rendering"])
def test_cancelling_stops_a_song_and_spoils_no_other(comfy, model, demo, stage):
    comfy.cancel_at = stage
    with pytest.raises(Interrupted):
        sing(comfy, model, duration=300, min_duration=300)
    assert max(comfy.bar) < 0.1 and comfy.texts[-1] == "Stopped"
    np.testing.assert_array_equal(sing(comfy, model).audio, demo.generate(instrumental=True, **SHORT)[0].audio)


def test_cancelling_stops_speech(comfy, speaker):
    comfy.cancel_at = "Speaking"
    with pytest.raises(Interrupted):
        comfy.run("M3Speak", speaker=speaker, text="Good morning to you. " * 200)


def test_the_model_stays_until_comfy_is_short_of_memory(comfy, model):
    assert has_to_load(comfy, model)
    comfy.management.free_memory(comfy.free_bytes, "gpu")
    assert not has_to_load(comfy, model)

    comfy.management.free_memory(comfy.free_bytes + 1, "gpu", ["kept"], for_dynamic=True)
    assert comfy.freed[-1] == ((comfy.free_bytes + 1, "gpu", ["kept"]), {"for_dynamic": True})
    assert has_to_load(comfy, model)

    comfy.management.unload_all_models()
    assert has_to_load(comfy, model)


def test_keep_loaded_off_frees_the_model_even_after_a_cancel(comfy):
    (model,) = comfy.run("M3LoadModel", model="(demo)", backend="cpu", keep_loaded=False)
    assert has_to_load(comfy, model) and has_to_load(comfy, model)
    comfy.cancel_at = "Rendering"
    with pytest.raises(Interrupted):
        sing(comfy, model)
    assert has_to_load(comfy, model)


def test_our_models_make_way_for_each_other(comfy, model, speaker):
    sing(comfy, model)
    comfy.run("M3Speak", speaker=speaker, text="Hello.")
    assert has_to_load(comfy, model)


def test_comfys_models_make_way_only_on_a_gpu(comfy, model):
    sing(comfy, model)
    assert not comfy.freed

    model.model.backend = "cuda"
    assert not has_to_load(comfy, model)
    assert comfy.freed == [((1e30, "gpu"), {})]


def test_a_model_that_comfy_has_forgotten_is_dropped(comfy):
    (model,) = comfy.run("M3LoadModel", model="(demo)", backend="cpu")
    sing(comfy, model)
    alive = weakref.ref(model.model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore::m3.NoticeWarning")
def test_packages_are_found_in_any_models_folder_or_by_path(comfy):
    comfy.folders["m3"].append(comfy.root / "elsewhere")
    package = m3.convert(demo=True, out=comfy.root / "elsewhere" / "mine", type=["q4_0", "f16"])
    assert comfy.options("M3LoadModel", "model")[0] == "mine"
    assert "mine" not in comfy.options("M3LoadSpeaker", "model")

    assert comfy.run("M3LoadModel", variant="f16", backend="cpu")[0].model.variant == "f16"
    by_path = {"model": "(demo)", "other": f' "{package.path}" ', "variant": "q4_0", "kv_type": "q8_0"}
    recipe = sing(comfy, comfy.run("M3LoadModel", backend="cpu", **by_path)[0]).recipe
    assert (recipe["variant"], recipe["kv_type"]) == ("q4_0", "q8_0")


@pytest.mark.parametrize("kind", ["M3LoadModel", "M3LoadSpeaker"])
def test_a_hub_id_is_looked_for_on_the_hub(comfy, kind):
    name = comfy.options(kind, "model")[-1]
    with pytest.raises(m3.Error, match="HF_HUB_OFFLINE") as raised:
        comfy.run(kind, model=name, backend="cpu")
    assert name in str(raised.value)


@pytest.mark.filterwarnings("ignore::m3.NoticeWarning")
def test_a_cancelled_download_is_finished_by_the_next_run(comfy, monkeypatch):
    package = m3.convert(demo=True, out=comfy.root / "published", type="q4_0")
    with Hub(package.path) as hub:
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        comfy.cancel_at, hub.trickles = "Downloading", True
        with pytest.raises(Interrupted):
            comfy.run("M3LoadModel", other="someone/songs", backend="cpu")
        assert not any((comfy.root / "hub").rglob("language_model*.gguf"))

        hub.trickles = False
        (model,) = comfy.run("M3LoadModel", other="someone/songs", backend="cpu")
    assert comfy.bar[-1] == 1 and sing(comfy, model).recipe["variant"] == "q4_0"


def test_higgs_is_converted_once(start, tmp_path, monkeypatch, conversions):
    # The demo's package, which lasts as long as its speaker, stands in for the hub's checkpoint.
    for name in "TMPDIR", "TMP":
        monkeypatch.setenv(name, str(tmp_path))
    demo = m3.Speaker(demo=True, backend="cpu")
    checkpoint = str(next(tmp_path.rglob("codec.gguf")).parent)

    for _ in "first", "restarted":
        comfy = start()
        monkeypatch.setattr("m3.comfy._conversion.HIGGS", checkpoint)
        (speaker,) = comfy.run("M3LoadSpeaker", model=checkpoint, backend="cpu")
    assert (len(conversions), speaker.model.variant, speaker.model.sample_rate) == (1, "q8_0", demo.sample_rate)
    assert comfy.options("M3LoadSpeaker", "model")[0] == "higgs-tts-3-4b"
    assert "higgs-tts-3-4b" not in comfy.options("M3LoadModel", "model")


@pytest.mark.filterwarnings("ignore::m3.NoticeWarning")
def test_comfy_files_are_converted_once_for_each_type(start, tmp_path, conversions):
    files = comfy_files.write(tmp_path / "models")
    (files[2].parent / "another_vae.safetensors").touch()
    comfy = start()
    take = sing(comfy, comfy.run("M3LoadComfyFiles", backend="cpu")[0])
    assert "Converting" in comfy.texts

    comfy = start()
    for type in "q4_0", "q8_0", "q4_0":
        assert comfy.run("M3LoadComfyFiles", type=type, backend="cpu")[0].model.variant == type
    assert [call["type"] for call in conversions] == ["q8_0", "q4_0"]

    m3.convert(*files, out=tmp_path / "direct")
    expected = m3.Model(tmp_path / "direct", backend="cpu").generate(instrumental=True, **SHORT)[0]
    np.testing.assert_array_equal(take.audio, expected.audio)


def test_changed_comfy_files_replace_only_their_own_package(comfy, conversions):
    vae = comfy_files.write(comfy.root / "models")[2]
    shutil.copy(vae, vae.with_name("other.safetensors"))
    comfy.run("M3LoadComfyFiles", vae="other.safetensors", backend="cpu")
    before = comfy.fingerprint("M3LoadComfyFiles")
    comfy.run("M3LoadComfyFiles", backend="cpu")
    assert comfy.fingerprint("M3LoadComfyFiles") == before

    os.utime(vae, (1, 1))
    assert comfy.fingerprint("M3LoadComfyFiles") != before
    comfy.run("M3LoadComfyFiles", backend="cpu")
    other, _, new = [call["out"] for call in conversions]
    assert set((comfy.root / "models" / "m3").iterdir()) == {other, new}


def test_an_int8_dit_is_not_rounded_again(comfy):
    comfy_files.write(comfy.root / "models", int8_dit=True)
    recipe = sing(comfy, comfy.run("M3LoadComfyFiles", backend="cpu")[0]).recipe
    assert "transformer_q8_r.gguf" in json.dumps(recipe["files"])


def test_a_cancelled_conversion_is_finished_by_the_next_run(comfy):
    comfy_files.write(comfy.root / "models")
    comfy.cancel_at = "Converting"
    with pytest.raises(Interrupted):
        comfy.run("M3LoadComfyFiles", backend="cpu")
    assert sing(comfy, comfy.run("M3LoadComfyFiles", backend="cpu")[0]).seconds > 1


def test_another_models_file_is_refused_by_name(comfy):
    vae = comfy_files.write(comfy.root / "models")[2].with_name("images.safetensors")
    comfy_files.save(vae, {"decoder.up.weight": ("F32", [1], bytes(4))})
    with pytest.raises(m3.Error, match="images.safetensors"):
        comfy.run("M3LoadComfyFiles", vae=vae.name, backend="cpu")
    assert not any((comfy.root / "models").glob("m3/*"))
