"""Small memories, and drivers that crash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import m3

pytestmark = pytest.mark.filterwarnings("ignore:The demo model is a toy")

UNTIL_THE_CRASH = """
import m3, os, pathlib
def look(_):
    if any("crashed" in verdict.read_text() for verdict in pathlib.Path("cache/m3/selftest").glob("[!.]*")):
        os._exit(7)
m3.Model(demo=True, backend="wgpu", progress=look)
"""
SONG = """
import m3
model = m3.Model(demo=True, backend="wgpu")
model.generate("slow", instrumental=True, duration=0.2, steps=1)[0].save("song.wav")
print(model.backend)
"""


def test_a_song_of_open_length_is_bounded_by_memory_and_starts():
    model = m3.Model(demo=True, backend="cpu", memory_limit="100MiB")
    events = model.stream("slow", instrumental=True, takes=16)
    assert "memory holds" in next(events).message
    assert any(isinstance(event, m3.Progress) and event.stage == "compose" for event in events)
    events.close()
    with pytest.raises(m3.DoesNotFitError):
        model.generate("slow", instrumental=True, takes=16, duration=360)


def on_a_crashing_driver(code):
    if "M3_REQUIRE_WGPU" not in os.environ:
        pytest.skip("it needs tools/with-lavapipe")
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": "512", "WGPU_BACKEND": "vulkan"}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


def test_python_outlives_a_compiler_that_crashes():
    ended = on_a_crashing_driver(UNTIL_THE_CRASH)
    assert ended.returncode == 7, ended.stderr


@pytest.mark.skipif("M3_SLOW" not in os.environ, reason="it takes minutes; tools/check-wgpu runs it")
def test_a_compiler_that_crashes_costs_one_notice_and_not_the_song():
    ended = on_a_crashing_driver(SONG)
    assert (ended.returncode, ended.stdout) == (0, "wgpu\n"), ended.stderr
    assert ended.stderr.count("the driver crashed") == 1 and Path("song.wav").stat().st_size > 10_000
