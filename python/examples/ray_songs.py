"""Makes a large set of songs with Ray, with one worker for each GPU of the cluster.

    python ray_songs.py songs.jsonl --out-dir songs --model audio-cpp/MiniMax-Music3-GGUF:q8_0 --address auto
    python ray_songs.py songs.jsonl --out-dir songs --demo --cpus 1

Each line of the file has `out`, the song's file name, and any keywords of `Model.generate` and `Take.save`:

    {"out": "tin-roof.flac", "caption": "Slow indie folk", "lyrics": "[verse]\\nPaper boats", "title": "Tin Roof"}

If a worker dies, Ray starts another and gives it the same song. The takes come back to this process to be saved, so the
machines need no shared disk. Run the same command again to make only the songs that are missing.
"""

import argparse
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util import ActorPool

import m3

Request = dict[str, Any]
FILE_OPTIONS = m3.FileOptions.__annotations__.keys()


class Worker:
    def __init__(self, **options: Any) -> None:
        self.model = m3.Model(**options)

    def describe(self) -> str:
        return f"{self.model.variant} on {self.model.device}"

    def make(self, out: Path, request: Request) -> tuple[Path, m3.Take | Exception]:
        options = {name: value for name, value in request.items() if name not in FILE_OPTIONS}
        try:
            return out, self.model.generate(**options)[0]
        except (m3.Error, TypeError) as error:
            return out, error


def read_requests(file: Path, out_dir: Path) -> tuple[dict[Path, Request], int]:
    """The requests by the file that each makes, and the number of lines that are not requests."""
    requests: dict[Path, Request] = {}
    bad_lines = 0
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            request = json.loads(line)
            if not isinstance(request, dict) or not isinstance(request.get("out"), str) or "takes" in request:
                raise ValueError('a line must be an object for one song, with "out" and without "takes"')
            name = request.pop("out")
            if out_dir / name in requests:
                raise ValueError(f"an earlier line makes {name}")
        except ValueError as error:
            print(f"line {number}: {error}", file=sys.stderr)
            bad_lines += 1
            continue
        # A worker would draw a new seed on each try.
        if request.get("seed") is None:
            request["seed"] = zlib.crc32(name.encode())
        requests[out_dir / name] = request
    return requests, bad_lines


def start_workers(model: str | None, demo: bool, cpus: int | None) -> ActorPool:
    resources = ray.cluster_resources()
    needs: dict[str, Any]
    if cpus:
        count = int(resources.get("CPU", 0)) // cpus
        needs, hardware = {"num_cpus": cpus}, {"backend": "cpu", "threads": cpus}
    else:
        count = int(resources.get("GPU", 0))
        # Ray sets CUDA_VISIBLE_DEVICES, so each worker's own card is its device 0. Only CUDA obeys that variable.
        needs, hardware = {"num_gpus": 1}, {"backend": "cuda"}
    if count < 1:
        sys.exit(f"the cluster cannot give a worker {cpus} cores" if cpus else "the cluster has no GPU; try --cpus N")

    # The limit on retries keeps a song that kills every worker from being tried for ever.
    actor: Any = ray.remote(max_restarts=-1, max_task_retries=2, **needs)(Worker)
    workers = [actor.remote(model=model, demo=demo, **hardware) for _ in range(count)]
    for description in ray.get([worker.describe.remote() for worker in workers]):
        print(f"a worker has {description}", file=sys.stderr)
    return ActorPool(workers)


def make_songs(pool: ActorPool, requests: dict[Path, Request]) -> None:
    for song in requests.items():
        pool.submit(lambda worker, song: worker.make.remote(*song), song)
    while pool.has_next():
        try:
            out, take = pool.get_next_unordered()
        except RayError as error:
            print(f"Ray gave up on a song: {error}", file=sys.stderr)
            continue
        try:
            if isinstance(take, Exception):
                raise take
            out.parent.mkdir(parents=True, exist_ok=True)
            take.save(out, **{name: value for name, value in requests[out].items() if name in FILE_OPTIONS})
            print(out, flush=True)
        except (m3.Error, OSError, TypeError, ValueError) as error:
            print(f"{out}: {error}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("requests", type=Path, help="a file of JSON lines")
    parser.add_argument("--out-dir", type=Path, default=Path(), help="the folder for the songs")
    parser.add_argument("--model", help="OWNER/NAME:VARIANT on the hub, or a folder that every machine has")
    parser.add_argument("--demo", action="store_true", help="use the built-in toy model")
    parser.add_argument("--address", default="local", help="a running cluster, such as auto [default: start one here]")
    parser.add_argument("--cpus", type=int, metavar="N", help="use no GPU, and start a worker for every N cores")
    args = parser.parse_args()

    requests, bad_lines = read_requests(args.requests, args.out_dir)
    # A song's file gets its name only when it is whole.
    missing = {out: request for out, request in requests.items() if not os.path.exists(out)}
    if missing:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(args.address, include_dashboard=False)
        make_songs(start_workers(args.model, args.demo, args.cpus), missing)

    failed = [out for out in missing if not os.path.exists(out)]
    for out in failed:
        print(f"not made: {out}", file=sys.stderr)
    print(f"{len(missing) - len(failed)} made, {len(requests) - len(missing)} already there", file=sys.stderr)
    return 1 if failed or bad_lines else 0


if __name__ == "__main__":
    sys.exit(main())
