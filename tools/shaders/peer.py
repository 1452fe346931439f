"""llama.cpp's Vulkan shaders for RDNA 3, with the definitions, tiles and subgroups that its host code gives them."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import radv

NAME = "llama.cpp"
# ggml's numbers for them.
TYPES = {"q4_0": 2, "q8_0": 8}
RDNA3 = 4


@dataclass
class Shader:
    source: str
    definitions: str
    wave: int
    constants: list[int]
    products_of_a_thread: int | None = None


def shaders(dtype: str) -> dict[tuple[str, str], Shader]:
    """By kernel and activations. It takes int8 for both on RDNA 3, and floats if it is told not to."""
    weights = f"DATA_A_{dtype.upper()}=1 D_TYPE=float"
    vector = f"{weights} FLOAT_TYPE=float FLOAT_TYPEV2=vec2 USE_SUBGROUP_ADD_NO_SHMEM=1"
    outputs = 2 if dtype == "q4_0" else 1
    matrix = (
        "COOPMAT=1 FLOAT16=1 ACC_TYPE=float ACC_TYPEV2=vec2 ACC_TYPE_VEC4=vec4 "
        "FLOAT_TYPE=float16_t FLOAT_TYPEV2=f16vec2 FLOAT_TYPEV4=f16vec4 FLOAT_TYPEV8=f16mat2x4"
    )
    halves = "MULMAT_QUANT=1 LOAD_VEC_B=8 B_TYPE=f16mat2x4 B_TYPE_SCALAR=float16_t B_TYPEV4=f16vec4 D_TYPE=float"
    return {
        ("gemm", "int8"): Shader(
            "mul_mmq_cm1",
            f"{matrix} {weights} D_TYPE_VEC4=vec4",
            32,
            [512, 128, 128, 32, 32, 32, 2, 16, 16, 16, 32, RDNA3],
        ),
        ("gemm", "floats"): Shader(
            "mul_mm", f"{matrix} {halves}", 64, [256, 128, 128, 32, 64, 64, 2, 16, 16, 16, 64, 1, TYPES[dtype]]
        ),
        ("gemv", "int8"): Shader("mul_mat_vecq", f"{vector} ACC_TYPE=float", 64, [64, 1, 2]),
        # A pass takes four times eight inputs, for both rows.
        ("gemv", "floats"): Shader(
            "mul_mat_vec", f"{vector} B_TYPE=float B_TYPEV2=vec2 B_TYPEV4=vec4", 64, [64, outputs, 2], 64 * outputs
        ),
    }


def name(kernel: str, dtype: str, activations: str) -> str:
    return f"{NAME} {kernel} {dtype} with {activations}"


def figures(cache: Path, scratch: Path) -> dict[str, radv.Figures]:
    sys.path.append(str(Path(__file__).parents[1] / "bench"))
    from llama_source import fetch

    folder = fetch(cache) / "ggml/src/ggml-vulkan/vulkan-shaders"
    program, spirv = scratch / "pipeline", scratch / "peer.spv"
    subprocess.run(["cc", Path(__file__).with_name("pipeline.c"), "-lvulkan", "-o", program], check=True)
    glslc: list[str | Path] = [cache / "shaderc/bin/glslc", "--target-env=vulkan1.2", "-o", spirv]
    found = {}
    for dtype in TYPES:
        for (kernel, activations), shader in shaders(dtype).items():
            options = [f"-D{definition}" for definition in shader.definitions.split()] + ["-O"] * (kernel == "gemv")
            subprocess.run([*glslc, *options, folder / f"{shader.source}.comp"], check=True)
            listing = radv.run("RDNA 3", [program, spirv, *map(str, [shader.wave, *shader.constants])])
            found[name(kernel, dtype, activations)] = radv.figures(listing, shader.products_of_a_thread)
    return found
