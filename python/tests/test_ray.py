"""The Ray example, on a cluster of two workers on this machine."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import m3

EXAMPLES = Path(__file__).parents[1] / "examples"

# The example, with workers that are killed halfway through a song: once for seed 2, and every time for seed 13.
WITH_KILLS = """
import json, os, signal, sys
from pathlib import Path

import ray_songs

deaths = Path("deaths").resolve()


class Doomed(ray_songs.Worker):
    def make(self, out, request):
        def die_halfway(progress):
            seed = request["seed"]
            if (progress.fraction or 0) >= 0.5 and (seed == 13 or seed == 2 and not any(deaths.glob("2-*"))):
                (deaths / f"{seed}-{os.getpid()}").write_text(json.dumps(progress.fraction))
                os.kill(os.getpid(), signal.SIGKILL)

        return super().make(out, {**request, "progress": die_halfway})


deaths.mkdir()
ray_songs.Worker = Doomed
sys.exit(ray_songs.main())
"""

SONGS = {
    f"{seed}.wav": {"caption": caption, "instrumental": True, "duration": 3, "seed": seed}
    for seed, caption in enumerate(["slow", "fast", "slow, minor", "fast, minor", "happy"])
}
SONGS["deep/no-seed.wav"] = {"caption": "sad", "lyrics": "[verse]\nPaper boats", "duration": 3}


def environment_for_ray(folder):
    # Without this file in its home, Ray asks three clouds' metadata services where it is, even with usage stats off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), str(Path(m3.__file__).parents[1])]),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On every system, this keeps Ray to loopback, and from finding its address by the route to a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": 0, "TPU": 0}),
    }


def run_example(folder, lines, program=(EXAMPLES / "ray_songs.py",)):
    (folder / "songs.jsonl").write_text("".join(f"{line}\n" for line in lines))
    command = [sys.executable, *program, "songs.jsonl", "--out-dir", "songs", "--demo", "--cpus", "1"]
    return subprocess.run(
        command, cwd=folder, env=environment_for_ray(folder), capture_output=True, text=True, timeout=600, check=False
    )


def lines_of(songs):
    return [json.dumps({"out": name, "sample_format": "f32", **request}) for name, request in songs.items()]


def assert_equal_to_runs_alone(folder, names):
    for name in names:
        request = {"seed": zlib.crc32(name.encode()), **SONGS[name]}
        alone = m3.Model(demo=True, backend="cpu").generate(**request)[0]
        expected = alone.save(folder / "alone.wav", sample_format="f32").read_bytes()
        assert (folder / "songs" / name).read_bytes() == expected, name


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL")
def test_killed_workers_and_bad_requests_cost_no_other_song(tmp_path):
    bad = {
        "deadly.wav": {**SONGS["0.wav"], "seed": 13},
        "too-long.wav": {**SONGS["0.wav"], "duration": 1e6},
        "misspelt.wav": {**SONGS["0.wav"], "captoin": "slow"},
        "unknown.kind": SONGS["0.wav"],
    }
    run = run_example(tmp_path, [*lines_of(bad), "{", "[]", *lines_of(SONGS), lines_of(SONGS)[0]], ("-c", WITH_KILLS))

    assert run.returncode == 1, run.stderr
    deaths = {path.name: json.loads(path.read_text()) for path in (tmp_path / "deaths").iterdir()}
    assert sorted(name.split("-")[0] for name in deaths) == ["13", "13", "13", "2"], run.stderr
    assert all(0.5 <= fraction < 1 for fraction in deaths.values())
    assert_equal_to_runs_alone(tmp_path, SONGS)

    said = run.stderr.splitlines()
    assert {line for line in said if line.startswith("not made")} == {f"not made: {Path('songs', it)}" for it in bad}
    assert [line.split(":")[0] for line in said if line.startswith("line ")] == ["line 5", "line 6", "line 13"]
    assert "captoin" in run.stderr and "duration" in run.stderr


def test_only_the_missing_songs_are_made(tmp_path):
    (tmp_path / "songs").mkdir()
    (tmp_path / "songs" / "0.wav").write_text("made before")

    run = run_example(tmp_path, lines_of({name: SONGS[name] for name in ("0.wav", "1.wav")}))

    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == [str(Path("songs", "1.wav"))]
    assert (tmp_path / "songs" / "0.wav").read_text() == "made before"
    assert_equal_to_runs_alone(tmp_path, ["1.wav"])
