"""Check tools/lyrics_score.py with whisper-tiny on espeak-ng's speech, right and wrong. Use tools/trained/python."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from lyrics_score import lines_of, score

VERSE = ["The morning sun is on the water", "My father has a house of stone"]
CHORUS = ["We will be together in the summer", "We will never be alone"]
SECOND = ["The children play around the garden", "And everybody knows my name"]
LYRICS = "\n".join(["[verse]", *VERSE, "[chorus]", *CHORUS, "[verse]", *SECOND, "[chorus]", *CHORUS])
OTHER = ["Please send the report to the office before the end of the week", "Our prices will increase in January"]


def check_scoring() -> None:
    def counts(heard: list[str], text: str = LYRICS) -> tuple[int, int, int]:
        result = score(lines_of(text), ". ".join(heard))
        return result.words_heard, result.words_counted, result.last_line_heard

    assert counts(VERSE + CHORUS) == (26, 26, 4), "a chorus that comes again later was heard only once"
    assert counts([*VERSE, "name"]) == (14, 14, 2), "a stray word does not lengthen what counts"
    assert counts(VERSE + SECOND) == (25, 37, 6), "lines that were skipped do count"
    assert counts([]) == (0, 49, 0)
    assert counts(["我们去看"], "[chorus]\n我们去看海\n清晨的站台") == (4, 5, 1)
    assert counts(["DON\u2019T go, caf\u00e9!"], "<|emotion:fear|>Don't go cafe\u0301. Stay.") == (3, 3, 1)


def check_hearing(folder: Path) -> None:
    def speak(name: str, lines: list[str], pause: float = 0.3) -> str:
        pieces = []
        for line in lines:
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / "line.wav", line], check=True)
            samples, rate = soundfile.read(folder / "line.wav")
            pieces += [samples, np.zeros(int(pause * rate))]
        soundfile.write(folder / name, np.concatenate(pieces)[:, None].repeat(2, 1), rate)
        (folder / name).with_suffix(".json").write_text(json.dumps({"lyrics": LYRICS}))
        return name

    def run(*words: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, str(Path(__file__).resolve().with_name("lyrics_score.py")), *words]
        options = ["--model", "openai/whisper-tiny", "--language", "en", "--json"]
        return subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True, check=False)

    # The first is longer than Whisper's window of 30 s.
    files = [
        speak("whole.flac", VERSE + CHORUS + SECOND + CHORUS, 2),
        speak("cut.wav", VERSE),
        speak("wrong.mp3", OTHER),
    ]
    done = run(*files, "--min-score", "0.6")
    print(done.stdout, end="")
    assert done.returncode == 1 and done.stderr.endswith("0.6: wrong.mp3\n"), done.stderr
    whole, cut, wrong = map(json.loads, done.stdout.splitlines())
    assert whole["score"] > 0.7 and whole["last_line_heard"] == 8
    assert cut["score"] > 0.7 and cut["last_line_heard"] == 2
    assert wrong["score"] < 0.2 and wrong["last_line_heard"] == 0
    assert run("wrong.mp3", "--text", ". ".join(OTHER), "--min-score", "0.7").returncode == 0

    for words, message in [
        (["line.wav"], "line.json"),
        (["cut.json"], "WAV"),
        (["cut.wav", "--text=[solo]"], "no words"),
    ]:
        done = run(*words)
        assert done.returncode == 1 and done.stderr.startswith("error: ") and message in done.stderr, done.stderr


if __name__ == "__main__":
    check_scoring()
    with tempfile.TemporaryDirectory() as scratch:
        check_hearing(Path(scratch))
    print("lyrics_score.py tells right words from wrong")
