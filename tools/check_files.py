#!/usr/bin/env python3
"""Check the loudness, true peak, rate and tags of m3-run's files with ffmpeg. Usage: check_files.py PROGRAMS_FOLDER"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TAGS = {"title": "雨上がり 🎵", "artist": "Zoë Ångström", "album": "Ночь"}
LYRICS = "[verse]\n雨停了\ncafé lights"
# MP3's own error comes on top of the ceiling.
PEAK_SLACK_DB = {"wav": 0.1, "flac": 0.1, "mp3": 0.5}


def run(*words: str | Path) -> subprocess.CompletedProcess[bytes]:
    done = subprocess.run(words, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done


def check(path: Path, lufs: float, ceiling: float, rate: int, cover: Path) -> None:
    log = run("ffmpeg", "-i", path, "-vn", "-af", "ebur128=peak=true", "-f", "null", "-").stderr.decode()
    loudness, peak = (float(re.findall(rf"{name}: +(\S+)", log)[-1]) for name in (" I", "Peak"))
    print(f"{path.name}: {loudness} LUFS for {lufs}, true peak {peak} dBTP under {ceiling}")
    assert abs(loudness - lufs) <= 0.5 and peak <= ceiling + PEAK_SLACK_DB[path.suffix[1:]]

    probe = json.loads(run("ffprobe", "-of", "json", "-show_format", "-show_streams", path).stdout)
    tags = {name.lower().split("-")[0]: text for name, text in probe["format"]["tags"].items()}
    assert (TAGS | {"lyrics": LYRICS}).items() <= tags.items() and "MiniMax-Music3" in tags["comment"], tags
    assert int(probe["streams"][0]["sample_rate"]) == rate
    assert run("ffmpeg", "-i", path, "-an", "-c", "copy", "-f", "image2pipe", "-").stdout == cover.read_bytes()


def main() -> None:
    m3_run = Path(sys.argv[1]).resolve() / "m3-run"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        png, jpeg, song = folder / "cover.png", folder / "cover.jpg", folder / "song.wav"
        for cover in (png, jpeg):
            run("ffmpeg", "-f", "lavfi", "-i", "testsrc=size=300x300", "-frames:v", "1", cover)
        tags = [f"--{name}={text}" for name, text in TAGS.items()]
        making = ["--demo", "--backend=cpu", "--seed=1", "--duration=10", "--preset=draft", f"--lyrics={LYRICS}"]
        run(m3_run, *making, *tags, "--cover", png, "--loudness=-20", "--sample-format=s24", "--out", song)
        check(song, -20, -1, 44100, png)
        # The demo's peaks stand 9 dB above its loudness, so the last two need the limiter.
        for lufs, ceiling, rate in [(-14, -1, 44100), (-9, -1, 48000), (-12, -5, 32000)]:
            for kind in PEAK_SLACK_DB:
                out = folder / f"{-lufs}.{kind}"
                options = [f"--loudness={lufs}", f"--true-peak={ceiling}", f"--sample-rate={rate}"]
                run(m3_run, "export", song, *options, "--cover", jpeg, "--out", out)
                check(out, lufs, ceiling, rate, jpeg)


if __name__ == "__main__":
    main()
