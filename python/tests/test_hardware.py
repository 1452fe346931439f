"""Small memories, and drivers that crash."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import m3

pytestmark = pytest.mark.filterwarnings("ignore:The demo model is a toy")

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


@pytest.mark.skipif("M3_REQUIRE_WGPU" not in os.environ, reason="it needs tools/with-lavapipe")
def test_a_compiler_that_crashes_does_not_end_python():
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": "512", "WGPU_BACKEND": "vulkan"}
    ended = subprocess.run([sys.executable, "-c", SONG], env=environment, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (0, "wgpu\n"), ended.stderr
    assert ended.stderr.count("the driver crashed") == 1 and Path("song.wav").stat().st_size > 10_000
