import pickle
from pathlib import Path

import numpy as np
import pytest

import m3

TEXT = "One two three. Four five six."


def test_speech_and_its_files_are_the_command_lines(speaker, m3_run):
    m3_run("speak --seed 4 --piece-size 15 --speed 1.5 --subtitles cli.srt --out cli.flac --text", TEXT)
    speech = pickle.loads(pickle.dumps(speaker.speak(TEXT, seed=4, piece_size=15, speed=1.5)))
    assert speech.audio.ndim == 1 and [piece["text"] for piece in speech.pieces] == ["One two three.", "Four five six."]
    speech.save("ours.flac", subtitles="ours.srt")
    m3_run("speak --replay ours.flac.jsonl --out again.flac")
    for ours, theirs in [("ours.flac", "cli.flac"), ("ours.srt", "cli.srt"), ("again.flac", "cli.flac")]:
        assert Path(ours).read_bytes() == Path(theirs).read_bytes()


def test_a_books_headings_are_saved_as_chapters(speaker, m3_run):
    Path("book.html").write_text("<html><h1>Dusk</h1><p>It shone.<h1>Dawn</h1>")
    m3_run("speak --seed 4 --text-file book.html --out cli.flac")
    speaker.speak(text_file="book.html", seed=4).save("ours.flac")
    saved = Path("ours.flac").read_bytes()
    assert b"CHAPTER002NAME=Dawn" in saved and saved == Path("cli.flac").read_bytes()


def test_a_voice_is_the_same_from_a_file_an_array_and_a_folder(speaker):
    clip = speaker.speak(TEXT, seed=1)
    Path("voices").mkdir()
    clip.save("voices/Ann.wav", sample_format="f32")
    cloned = speaker.speak("Hello there.", seed=2, voice_ref="voices/Ann.wav").audio
    stereo = np.stack([clip.audio] * 2, axis=1)
    assert np.array_equal(cloned, speaker.speak("Hello there.", seed=2, voice_ref=(stereo, clip.sample_rate)).audio)
    named = m3.Speaker(demo=True, backend="cpu", voices="voices").speak("Hello there.", seed=2, voice="ann")
    assert np.array_equal(cloned, named.audio)
    assert not np.array_equal(cloned, speaker.speak("Hello there.", seed=2).audio)


def test_a_stream_ends_with_the_whole(speaker):
    *events, speech = speaker.stream(TEXT, seed=1)
    assert np.array_equal(np.concatenate([it.samples for it in events if isinstance(it, m3.Audio)]), speech.audio)


@pytest.mark.parametrize(
    ("text", "options", "field"),
    [
        (" ", {}, "text"),
        ("***", {}, "text"),
        ("Hi.", {"voice": "nobody"}, "voice"),
        ("Hi.", {"voice_ref": (np.zeros(24000), 24000)}, "voice_ref"),
        ("Hi.", {"voice_ref": (np.ones((2, 24000)), 24000)}, "voice_ref"),
    ],
)
def test_bad_requests_name_their_field(speaker, text, options, field):
    with pytest.raises(m3.InvalidError) as caught:
        speaker.speak(text, **options)
    assert caught.value.field == field


def test_a_replay_and_a_redo_are_the_command_lines(speaker, m3_run):
    first = speaker.speak(TEXT, seed=4, piece_size=15, speed=1.5)
    first.save("first.flac", title="News")
    assert np.array_equal(speaker.speak(replay=first).audio, first.audio)
    m3_run("speak --replay first.flac.jsonl --redo 2 --out cli.flac")
    redone = pickle.loads(pickle.dumps(speaker.speak(replay="first.flac.jsonl", redo=[2])))
    assert [piece["draws"] for piece in redone.pieces] == [1, 2]
    redone.save("ours.flac")
    for ending in ["flac", "flac.jsonl"]:
        assert Path(f"ours.{ending}").read_bytes() == Path(f"cli.{ending}").read_bytes()
    assert np.array_equal(speaker.speak(replay=redone).audio, redone.audio)
