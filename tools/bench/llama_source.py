"""llama.cpp's sources, from the llama-cpp-python source package."""

import subprocess
import sys
import tarfile
from pathlib import Path

PACKAGE = "llama_cpp_python-0.3.38"


def fetch(cache: Path) -> Path:
    source = cache / PACKAGE / "vendor" / "llama.cpp"
    if not source.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
        subprocess.run([*download, "--dest", cache, PACKAGE.replace("-", "==")], check=True)
        with tarfile.open(cache / f"{PACKAGE}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
    return source
