"""What a kernel comes to on a card, read from the assembler's report and from its machine code."""

import re
from typing import NamedTuple

# By compute capability, a multiprocessor's threads, blocks and bytes of shared memory, and the bytes that it sets aside
# for each block. They are from NVIDIA's programming guide. All have 65,536 registers, in four equal parts.
MULTIPROCESSORS = {
    75: (1024, 16, 64 << 10, 0),
    89: (1536, 24, 100 << 10, 1024),
    90: (2048, 32, 228 << 10, 1024),
    120: (1536, 24, 100 << 10, 1024),
}
FLOAT = re.compile(r"F(?!ENCE|LO)|H(?!ALT)|D(?!EPBAR)|MUFU|I2F")


class Figures(NamedTuple):
    """Blocks have their most threads and no dynamic shared memory. The main loop is the innermost one with the most
    multiply-adds, of which a kernel with a form for each type of weights has several; this is the longest."""

    kernel: str
    sm: int
    registers: int
    resident_blocks: int
    loop_instructions: int
    loop_mma: int
    loop_float: int


def resident_blocks(card: int, threads: int, registers: int, shared: int) -> int:
    most_threads, most_blocks, most_shared, reserved = MULTIPROCESSORS[card]
    # A warp gets its registers in units of 256.
    warps = 4 * (16384 // (-(-registers // 8) * 256))
    return min(most_blocks, most_threads // threads, warps // (threads // 32), most_shared // max(shared + reserved, 1))


def innermost_loops(code: str) -> list[list[str]]:
    """The opcodes from each label to a branch back to it. Only loops that multiply count."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    spans: list[range] = []
    for line in code.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*)", line):
            # The assembler also loads constants with a product of zeros, to spread moves over the pipes.
            opcodes.append("MOV" if re.search(r"HFMA2\S* R\d+, -RZ, RZ", line) else instruction[1])
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                spans.append(range(labels[target[0]], len(opcodes)))
    spans = [
        span for span in spans if any(it.startswith(("HMMA", "IMMA", "FFMA")) for it in opcodes[span.start : span.stop])
    ]
    inner = (span for span in spans if not any(span.start < it.start and it.stop <= span.stop for it in spans))
    return [opcodes[span.start : span.stop] for span in inner]


def figures(card: int, ptx: str, report: str, code: str) -> list[Figures]:
    def mma(loop: list[str]) -> int:
        return sum(opcode.startswith(("HMMA", "IMMA")) for opcode in loop)

    found = []
    sections = dict(re.findall(r"^\.text\.(\w+):$(.*?)(?=^\.text\.|\Z)", code, re.DOTALL | re.MULTILINE))
    for name, registers, rest in re.findall(
        r"entry function '(\w+)'.*?Used (\d+) registers([^\n]*)", report, re.DOTALL
    ):
        threads = int(re.findall(rf"\.entry {name}\(.*?\.maxntid (\d+)", ptx, re.DOTALL)[0])
        shared = sum(map(int, re.findall(r"(\d+) bytes smem", rest)))
        loop = max(
            innermost_loops(sections[name]), key=lambda loop: (mma(loop), loop.count("FFMA"), len(loop)), default=[]
        )
        floats = sum(bool(FLOAT.match(opcode)) for opcode in loop if not opcode.startswith("HMMA"))
        blocks = resident_blocks(card, threads, int(registers), shared)
        found.append(Figures(name, card, int(registers), blocks, len(loop), mma(loop), floats))
    return found
