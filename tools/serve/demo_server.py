"""The demo model behind `m3-run serve`, on a free loopback port."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

KEY = "open-sesame"


def start(
    programs: Path, options: list[str], port: int = 0, log: IO[str] | None = None
) -> tuple[subprocess.Popen[str], str]:
    """Gives the server and its address. It asks for KEY."""
    # Clients must not send requests for loopback to a proxy.
    os.environ["no_proxy"] = "127.0.0.1,localhost"
    command = [str(programs / "m3-run"), "serve", "--backend", "cpu", "--port", str(port), *options]
    server = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | {"M3_API_KEY": KEY}
    )
    assert server.stdout
    url = server.stdout.readline().strip()
    if not url.startswith("http://127.0.0.1:"):
        server.kill()
        raise AssertionError("the server did not start")
    return server, url


@contextlib.contextmanager
def demo_server(programs: Path, options: list[str] | None = None) -> Iterator[str]:
    """Gives the server's address. `options` replace those for the model and the folder."""
    with tempfile.TemporaryDirectory() as songs:
        server, url = start(programs, options or ["--demo", "--songs", songs])
        with server:
            try:
                yield url
            finally:
                server.terminate()
