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
# A lossy codec's own error comes on top of the ceiling.
PEAK_SLACK_DB = {"wav": 0.1, "flac": 0.1, "mp3": 0.5, "m4a": 0.5}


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


def check_foreign_tags(m3_run: Path, folder: Path) -> None:
    """What ffmpeg wrote, it must read again from an export."""
    tags = {"genre": "Folk", "date": "2026", "album_artist": "Zoë", "composer": "Ann", "track": "3"}
    chapters = [(0.0, "Début"), (0.25, "Middle"), (1.25, "Close")]
    lines = [";FFMETADATA1", *(f"{name}={text}" for name, text in tags.items())]
    for (start, title), end in zip(chapters, (250, 1250, 2000), strict=True):
        lines += ["[CHAPTER]", "TIMEBASE=1/1000", f"START={start * 1000:.0f}", f"END={end}", f"title={title}"]
    (folder / "tags.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    for source in (folder / f"foreign.{kind}" for kind in ("mp3", "m4a", "opus")):
        run("ffmpeg", "-f", "lavfi", "-i", "sine=d=2", "-i", folder / "tags.txt", "-map_metadata", "1", source)
        for kind in ("flac", "mp3", "opus", "wav", "m4a"):
            out = source.with_name(f"from-{source.suffix[1:]}.{kind}")
            run(m3_run, "export", source, "--out", out)
            probe = json.loads(
                run("ffprobe", "-of", "json", "-show_format", "-show_streams", "-show_chapters", out).stdout
            )
            own = probe["format"].get("tags", {}) | probe["streams"][0].get("tags", {})
            found = {name.lower(): text for name, text in own.items()}
            assert tags.items() <= found.items(), (out, found)
            heard = [(round(float(it["start_time"]), 2), it["tags"]["title"]) for it in probe["chapters"]]
            assert heard == chapters, (out, heard)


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
        high = folder / "high.flac"
        run(m3_run, "export", song, "--sample-rate=384000", "--out", high)
        check(high, -20, -1, 384000, png)
        check_foreign_tags(m3_run, folder)


if __name__ == "__main__":
    main()
