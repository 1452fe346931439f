"""The mixes of types for `compare_kl.py --mix`: llama.cpp's Q4_K_M, and those that m3's own code measures and chooses."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

BITS = {"q4_0": 4.5, "q4_k": 4.5, "q5_0": 5.5, "q5_k": 5.5, "q6_k": 6.5625, "q8_0": 8.5, "f16": 16}

# By a tensor's name in the checkpoint.
Matrices = dict[str, np.ndarray]
Mix = dict[str, str]


def size(mix: Mix, matrices: Matrices) -> int:
    return int(sum(BITS[mix[name]] * values.size for name, values in matrices.items()) / 8)


def q4_k_m(matrices: Matrices, layers: int) -> Mix:
    """Values and down projections get q6_k in the first and the last eighth of the layers, and in every third between."""
    eighth = layers // 8
    wider = [at for at in range(layers) if at < eighth or at >= 7 * layers // 8 or (at - eighth) % 3 == 2]
    names = {f"model.layers.{at}.{role}.weight" for at in wider for role in ("self_attn.v_proj", "mlp.down_proj")}
    return {name: "q6_k" if name in names else "q4_k" for name in matrices}


def choose(
    program: str,
    matrices: Matrices,
    moments: Matrices,
    samples: int,
    loss: Callable[[Matrices], float],
    budgets: list[int],
) -> list[Mix]:
    """A mix for each budget. `program` is examples/mix.rs, and `loss` runs the model with some matrices replaced."""
    prefix = "language_model/"
    importance: Matrices = {}
    for name, runs in moments.items():
        importance[prefix + name] = np.concatenate([run[np.tril_indices(len(run))] for run in runs])
        importance[f"{prefix}{name}:samples"] = np.array([samples], np.float32)
        importance[f"{prefix}{name}:first_row"] = matrices[name][0]
    mixes = []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("weights", "importance", "stand-ins")]
        save_file({prefix + name: values for name, values in matrices.items()}, files[0])
        save_file(importance, files[1], {"m3_importance": "3"})
        command = [program, *map(str, [*files, *budgets])]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chooser:
            for line in chooser.stdout or []:
                if line == "trial\n":
                    padded = {name.removeprefix(prefix): values for name, values in load_file(files[2]).items()}
                    stand_ins = {name: values[:, : matrices[name].shape[1]] for name, values in padded.items()}
                    print(loss(stand_ins), file=chooser.stdin, flush=True)
                else:
                    mixes.append({name.removeprefix(prefix): kind for name, kind in json.loads(line).items()})
    if chooser.returncode:
        raise subprocess.CalledProcessError(chooser.returncode, command)
    return mixes
