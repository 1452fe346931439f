"""Has RADV compile shaders for a Radeon that is not there, and reads what it prints of them."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

WITH_RADEON = Path(__file__).parents[1] / "with-radeon"
CHIPS = {"RDNA 2": "navi21", "RDNA 3": "navi31", "RDNA 4": "gfx1201"}
# The multiply-adds of one instruction of a wave, and of one of a thread.
OF_A_WAVE = {"v_wmma": 16**3}
OF_A_THREAD = {"v_dot4": 4, "v_fma": 1, "v_dual_fma": 1}


@dataclass(frozen=True)
class Figures:
    """From `instructions` on, they are of one pass of one wave through the main loop."""

    wave: int
    registers: int
    spills: int
    shared_bytes: int
    # That a SIMD can hold.
    waves: int
    instructions: int
    vector: int
    matrix: int
    loads: int
    shared_loads: int
    # The most instructions between a load and the wait for it.
    lead: int
    products: int

    def per_product(self) -> float:
        """An instruction counts once for each thread of its wave."""
        return self.instructions * self.wave / self.products


def run(chip: str, command: Sequence[str | Path]) -> str:
    """What the driver printed."""
    environment = os.environ | {"RADV_DEBUG": "cs,asm,shaderstats"}
    done = subprocess.run(
        [WITH_RADEON, CHIPS[chip], *command], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        last = re.findall(r"^== (.*)", done.stderr, re.MULTILINE)[-1:]
        raise SystemExit(f"error: RADV failed for {chip}, at {last}:\n{done.stderr[-2000:]}")
    return done.stderr


def multiply_adds(code: list[str], wave: int) -> int:
    rates = OF_A_WAVE | {name: count * wave for name, count in OF_A_THREAD.items()}
    # A line may hold two instructions that are issued together.
    halves = (half for line in code for half in line.split(" :: "))
    return sum(rate for half in halves for name, rate in rates.items() if half.startswith(name))


def main_loop(listing: str, wave: int) -> list[str]:
    """The loop that multiplies most, without the loops inside it."""
    # These branches only give zeros in place of what lies past an edge.
    listing = re.sub(r"^\ts_branch .*\nBB\d+:\n(\tv_mov_b32_e32 v\d+, 0 .*\n)+(?=BB)", "", listing, flags=re.MULTILINE)
    code: list[str] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for label, instruction in re.findall(r"^(BB\d+):|^\t(.*?)\s*;", listing, re.MULTILINE):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        if (target := instruction.split()[-1]) in labels:
            ends[labels[target]] = len(code)

    def own(start: int, end: int) -> list[str]:
        inner = [range(*loop) for loop in ends.items() if loop != (start, end) and start <= loop[0] < loop[1] <= end]
        return [code[at] for at in range(start, end) if not any(at in loop for loop in inner)]

    return max((own(*loop) for loop in ends.items()), key=lambda loop: multiply_adds(loop, wave), default=[])


def is_load(instruction: str) -> bool:
    return instruction.startswith(("buffer_load", "global_load"))


def lead(loop: list[str]) -> int:
    """Loads return in order, and a wait says how many may still be under way."""
    pending: list[int] = []
    longest = 0
    for at, instruction in enumerate(3 * loop):
        if is_load(instruction):
            pending.append(at)
        elif wait := re.search(r"vmcnt\((\d+)\)|s_wait_loadcnt(_dscnt)? (\w+)", instruction):
            left = int(wait[1] or wait[3], 0) >> (8 if wait[2] else 0)
            while len(pending) > left:
                longest = max(longest, at - pending.pop(0))
    return longest


def figures(listing: str, products_of_a_thread: int | None = None) -> Figures:
    """Give the products if the loop also has multiply-adds that decode or scale."""

    def statistic(name: str) -> int:
        return int(re.findall(rf"^{name}: (\d+)", listing, re.MULTILINE)[0])

    wave = 32 if re.search(r"\b(exec|vcc)_lo\b", listing) and not re.search(r"\b(exec|vcc)\b", listing) else 64
    loop = main_loop(listing, wave)

    def count(*prefixes: str) -> int:
        return sum(instruction.startswith(prefixes) for instruction in loop)

    widest = [it for it in loop if it.startswith("v_wmma")] or [it for it in loop if it.startswith("v_dot4")] or loop
    found = multiply_adds(widest, wave)
    products = products_of_a_thread * wave if products_of_a_thread else found
    assert products <= found, f"the main loop has {found} multiply-adds, and not {products}"
    return Figures(
        wave=wave,
        registers=statistic("VGPRs"),
        spills=statistic("Spilled VGPRs") + statistic("Spilled SGPRs") + statistic("Scratch size"),
        shared_bytes=statistic("LDS size"),
        waves=statistic("Subgroups per SIMD"),
        instructions=len(loop),
        vector=count("v_") - count("v_wmma"),
        matrix=count("v_wmma"),
        loads=sum(map(is_load, loop)),
        shared_loads=count("ds_load", "ds_read"),
        lead=lead(loop),
        products=products,
    )
