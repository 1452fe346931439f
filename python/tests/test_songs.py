import base64
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import m3

SHORT = {"duration": 1, "steps": 2}
WORDS = "--caption slow --lyrics la --duration 1 --steps 2"


def same_files(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()


def test_a_take_is_the_command_lines_wav(model, m3_run):
    m3_run(f"{WORDS} --seed 8 --sample-format f32 --out cli.wav")
    takes = model.generate("slow", lyrics="la", seed=np.int64(7), takes=2, **SHORT)
    assert [take.seed for take in takes] == [7, 8]
    audio = takes[1].audio
    assert audio.dtype == np.float32 and audio.shape[1] == 2 and audio.flags.writeable and audio.std() > 0.001
    assert Path("cli.wav").read_bytes().split(b"data", 1)[1][4:] == audio.astype("<f4").tobytes()


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus", "aac", "m4a"])
def test_saved_files_are_the_command_lines_even_after_pickling(model, m3_run, kind):
    m3_run(f"{WORDS} --seed 7 --title 雨 --loudness -20 --out cli.{kind}")
    (take,) = pickle.loads(pickle.dumps(model.generate("slow", "la", seed=7, **SHORT)))
    assert take.save(f"ours.{kind}", title="雨", loudness=-20) == Path(f"ours.{kind}")
    assert same_files(f"ours.{kind}", f"cli.{kind}") and same_files("ours.json", "cli.json")


def test_a_take_its_recipe_and_its_file_all_replay(model):
    (take,) = model.generate("slow", instrumental=True, **SHORT)
    take.save("song.wav")
    for source in [take, take.recipe, json.loads(json.dumps(take.recipe)), "song.json", Path("song.json")]:
        assert np.array_equal(model.generate(replay=source)[0].audio, take.audio)


def test_edits_are_the_command_lines_and_keep_the_songs_tags(model, m3_run):
    m3_run(f"{WORDS} --seed 7 --title Mine --out song.flac")
    m3_run("--replace song.json --from 0.2 --to 0:00.6 --seed 3 --candidates 2 --out cli.flac")
    model.generate(replace="song.json", from_=0.2, to="0:00.6", seed=3, candidates=2)[0].save("ours.flac")
    assert same_files("ours.flac", "cli.flac") and b"Mine" in Path("ours.flac").read_bytes()
    assert model.generate(continue_="song.json", extend=1)[0].seconds == pytest.approx(2, abs=0.05)


def test_a_stream_has_the_same_audio_in_parts(model):
    events = list(model.stream("slow", instrumental=True, seed=1, duration=10, min_duration=10, steps=1))
    parts = [event.samples for event in events if isinstance(event, m3.Audio)]
    (take,) = [event for event in events if isinstance(event, m3.Take)]
    assert len(parts) > 1 and np.array_equal(np.concatenate(parts), take.audio)
    progress = [event for event in events if isinstance(event, m3.Progress)]
    fractions = [event.fraction for event in progress]
    assert fractions == sorted(fractions) and fractions[0] < 0.1 and fractions[-1] == pytest.approx(1)
    assert {"compose", "flow", "vocoder"} <= {event.stage for event in progress}


def test_a_notice_is_a_warning_at_the_callers_line(model, monkeypatch):
    for home in ["HOME", "USERPROFILE"]:
        monkeypatch.setenv(home, str(Path.cwd()))
    Path("lyrics.txt").write_text("[00:01.00]la la", encoding="utf-16")
    with pytest.warns(m3.NoticeWarning, match="timed text") as caught:
        (take,) = model.generate("slow", lyrics_file=Path("~/lyrics.txt"), **SHORT)
    assert caught[0].filename == __file__ and "la la" in take.recipe["lyrics"]


def test_a_notebook_gets_a_player(model):
    (take,) = model.generate("slow", "la", **SHORT)
    take.save("plain.mp3", tags=False)
    data = re.search(r'<audio controls src="data:audio/mpeg;base64,([^"]+)"', take._repr_html_())[1]
    assert base64.b64decode(data) == Path("plain.mp3").read_bytes()


@pytest.mark.parametrize(
    ("options", "kind", "field", "words"),
    [
        ({"top_k": 0}, m3.InvalidError, "top_k", "top_k"),
        ({"seed": -1}, m3.InvalidError, "seed", "whole number"),
        ({"duration": float("nan")}, m3.InvalidError, "duration", "duration"),
        ({"steps": object()}, m3.InvalidError, "steps", "cannot use"),
        ({"preset": "\ud800"}, m3.InvalidError, "preset", "surrogate"),
        ({"preset": "best"}, m3.InvalidError, "preset", "draft"),
        ({"from_": 1}, m3.InvalidError, "from_", "continue_"),
        ({"instrumental": True}, m3.InvalidError, "lyrics", "not both"),
        ({"lora": "absent.safetensors:0.5"}, m3.InvalidError, "lora", "absent.safetensors"),
        ({"replay": "absent.json"}, m3.NotFoundError, None, "absent.json"),
    ],
)
def test_errors_have_a_type_and_a_field(model, options, kind, field, words):
    with pytest.raises(kind, match=words) as caught:
        model.generate("slow", "la", **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.field, str(copy)) == (kind, field, str(caught.value))


def test_a_misplaced_keyword_says_where_it_belongs(model):
    with pytest.raises(TypeError, match="'title'; give it to `save`"):
        model.generate("slow", "la", title="x")


def test_a_bad_save_leaves_nothing(model):
    (take,) = model.generate("slow", "la", **SHORT)
    for path, options, kind in [
        ("a.ogg", {}, m3.OutputError),
        ("absent/a.wav", {}, m3.OutputError),
        ("a.flac", {"sample_format": "f32"}, m3.InvalidError),
        ("a.flac", {"cover": "absent.png"}, m3.InvalidError),
    ]:
        with pytest.raises(kind):
            take.save(path, **options)
    spoiled = [take.audio.T, take.audio * np.nan]
    for audio in spoiled:
        take.audio = audio
        with pytest.raises(m3.InvalidError, match="audio"):
            take.save("a.wav")
    assert not list(Path().iterdir())


def test_a_caption_comes_from_fields():
    assert m3.caption("folk", bpm=84) == "Global Metadata\nBasic Attributes: bpm is 84. Folk."
    with pytest.raises(m3.InvalidError, match="give a note") as raised:
        m3.caption("folk", key="H")
    assert raised.value.field == "key"
