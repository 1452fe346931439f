"""A server for one check, which the check may fill with songs, stop and start again."""

import contextlib
import json
import random
import re
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from demo_server import KEY, start
from safetensors.numpy import save_file

from .browsers import HOST

T = TypeVar("T")
SONG = {"caption": "Slow folk", "lyrics": "[verse]\nla la", "duration": 2, "preset": "draft", "seed": 7}
# The demo ends a song when it likes, unless it is held to a length.
ENDLESS = {"duration": 360, "min_duration": 360, "steps": 1000, "step_tolerance": 0}
# Below those that the system hands out, so that nothing takes a server's port while it is stopped.
UNUSED_PORTS = random.sample(range(20_000, 32_000), 1000)


def until(found: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + 45
    while not (result := found()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return result


def new_port() -> int:
    """Never the same twice, as a browser would still have the key and the drafts of that origin."""
    while True:
        port = UNUSED_PORTS.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def make_package(programs: Path, package: Path) -> None:
    """The demo, with heads to sync lyrics by. Untrained ones follow nothing, but they give times."""
    command = [str(programs / "m3-convert"), "demo", "--out", str(package), "--type", "q8_0", "--slim-head"]
    subprocess.run(command, check=True, capture_output=True)
    sidecar = {"m3_alignment": 1, "heads": [{"layer": 1, "head": 0}], "lead_seconds": 0.1}
    (package / "config").mkdir(exist_ok=True)
    (package / "config/alignment.json").write_text(json.dumps(sidecar))


class Server:
    def __init__(self, programs: Path, package: Path, folder: Path) -> None:
        self.programs, self.folder = programs, folder
        self.songs, self.adapters = folder / "songs", folder / "adapters"
        self.adapters.mkdir(parents=True)
        self.model = ["--model", str(package)]
        self.key = KEY
        self.log = folder / "log"
        self.port = new_port()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, *options: str) -> None:
        own = ["--songs", str(self.songs), "--api-key", self.key, "--allow-host", HOST, "--threads", "1"]
        own += [] if "--speech" in self.model else ["--adapters", str(self.adapters)]
        with self.log.open("a") as log:
            self.process, self.url = start(self.programs, [*self.model, *own, *options], self.port, log)

    def stop(self) -> None:
        with self.process:
            self.process.kill()

    def restart(self, *options: str) -> None:
        self.stop()
        self.start(*options)

    def send(self, method: str, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        address = urllib.parse.urljoin(f"http://127.0.0.1:{self.port}/v1/", path)
        request = urllib.request.Request(address, data, {"Authorization": f"Bearer {self.key}"}, method=method)
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read()

    def get(self, path: str) -> Any:
        return json.loads(self.send("GET", path))

    def jobs(self) -> list[Any]:
        return self.get("jobs")["data"]

    def recipe(self, job: str, take: int = 1) -> Any:
        return self.get(f"jobs/{job}/takes/{take}/recipe")

    def synced_lines(self, job: str) -> int:
        """In all of a job's takes."""
        takes = [number for number, take in enumerate(self.get(f"jobs/{job}")["takes"], 1) if take["lrc"]]
        return sum(len(re.findall(rb"(?m)^\[\d", self.send("GET", f"jobs/{job}/takes/{it}/lrc"))) for it in takes)

    def submit(self, **fields: object) -> str:
        return json.loads(self.send("POST", "jobs", SONG | fields))["id"]

    def wait(self, job: str, status: str = "done") -> str:
        until(lambda: self.get(f"jobs/{job}")["status"] == status, f"a job to be {status}")
        return job

    def song(self, **fields: object) -> str:
        return self.wait(self.submit(**fields))

    def edit(self, **fields: object) -> str:
        """A song with only these fields, so that it takes the rest from its source."""
        return self.song(**dict.fromkeys(SONG) | fields)

    def occupy(self) -> str:
        """Keeps the model busy until the job is cancelled."""
        return self.wait(self.submit(**ENDLESS), "running")

    def cancel(self, job: str) -> None:
        self.send("POST", f"jobs/{job}/cancel")

    def write_adapter(self, name: str) -> Path:
        noise = np.random.default_rng(1)
        shapes = {"lora_A": (4, 256), "lora_B": (256, 4)}
        tensors = {
            f"model.layers.0.mlp.up_proj.{half}.weight": noise.normal(0, 0.05, shape).astype(np.float32)
            for half, shape in shapes.items()
        }
        path = self.adapters / f"{name}.safetensors"
        save_file(tensors, path)
        return path
