"""The examples in the README and in the manual, as they stand there."""

import re
import subprocess
import sys
from pathlib import Path

from test_ray import environment_for_ray

ROOT = Path(__file__).parents[2]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run_python(text):
    subprocess.run([sys.executable, "-c", "\n".join(blocks(text, "python"))], check=True)


def test_each_way_in_that_the_readme_shows(tmp_path):
    section = (ROOT / "README.md").read_text("utf-8").split("## From other programs")[1].split("\n## ")[0]
    run_python(section)
    assert Path("song.flac").read_bytes().startswith(b"fLaC")

    Path("python").symlink_to(ROOT / "python")
    Path("path/to/ComfyUI/custom_nodes").mkdir(parents=True)
    script = f'python() {{ "{sys.executable}" "$@"; }}\n' + "".join(blocks(section, "sh"))
    subprocess.run(["bash", "-ec", script], env=environment_for_ray(tmp_path), check=True, timeout=600)
    assert list(Path("path/to/ComfyUI/custom_nodes/ComfyUI-m3/example_workflows").glob("*.json"))
    assert all(Path(folder, "a.flac").read_bytes().startswith(b"fLaC") for folder in ["songs", "more"])


def test_the_page_on_python():
    run_python((ROOT / "docs/python.md").read_text("utf-8"))
    assert {"song.flac", "streamed.wav", "weather.mp3", "weather.srt"} <= {path.name for path in Path().iterdir()}
