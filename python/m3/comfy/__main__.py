"""Adds a pack to a ComfyUI that takes its nodes from this m3. Run it with the Python that ComfyUI uses."""

import argparse
import shutil
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m m3.comfy", description=__doc__)
    parser.add_argument("folder", type=Path, help="ComfyUI's folder, which holds custom_nodes")
    nodes = parser.parse_args().folder.expanduser() / "custom_nodes"
    if not nodes.is_dir():
        parser.error(f"{nodes} is not a folder; name the folder that holds ComfyUI's custom_nodes")

    pack = nodes / "ComfyUI-m3"
    try:
        # A released pack's own m3 would hide this one.
        if (pack / "lib").exists():
            shutil.rmtree(pack / "lib")
        shutil.copytree(
            Path(__file__).with_name("pack"), pack, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
    except OSError as error:
        parser.exit(1, f"cannot write {pack}: {error}\n")
    print(f"Wrote {pack}. Restart ComfyUI, and look for ComfyUI-m3 among its templates.")


if __name__ == "__main__":
    main()
