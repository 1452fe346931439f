"""Check that m3-convert merges each kind of adapter that PEFT writes as PEFT does, or refuses it by name.

Usage: tools/trained/python tools/check_adapters.py PROGRAMS_FOLDER
"""

import dataclasses
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import torch
import transformers
from peft.tuners import lora

DEMO = Path(__file__).resolve().parent.parent / "demo"
NEEDED_DB = 80
MODULES = ["q_proj", "k_proj", "down_proj"]
PATTERNS = {r"^model\.layers\.0\..*": 3, r"(?<!self_attn\.)down_proj": 20, "^q_proj": 99, r"layers\.\d\.\D*k_proj": 32}

# Each case is a type, the settings of its config, and the name that a refusal must have, or None if it must be merged.
Case = tuple[str, dict[str, Any], str | None]
LORA_VARIANTS: list[tuple[dict[str, Any], str | None]] = [
    ({}, None),
    ({"use_rslora": True}, None),
    ({"alpha_pattern": PATTERNS, "rank_pattern": {"k_proj": 2}}, None),
    ({"use_dora": True}, None),
    ({"use_dora": True, "use_rslora": True, "init_lora_weights": "olora"}, None),
    ({"use_dora": True, "init_lora_weights": "pissa"}, None),
    ({"init_lora_weights": "pissa", "alpha_pattern": PATTERNS, "rank_pattern": {"q_proj": 16}}, None),
    *(
        ({"init_lora_weights": start}, None)
        for start in [False, "gaussian", "orthogonal", "mica", "nora", "olora", "OLoRA", "pissa"]
    ),
    ({"init_lora_weights": "eva", "eva_config": lora.EvaConfig()}, None),
    ({"target_modules": ["lm_head"]}, None),
    ({"layers_to_transform": [1], "exclude_modules": ["k_proj"], "lora_dropout": 0.1, "fan_in_fan_out": True}, None),
    ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
    ({"target_modules": ["embed_tokens"]}, "lora_embedding"),
    ({"modules_to_save": ["norm"]}, "norm.weight"),
    ({"trainable_token_indices": [1, 2]}, "trainable_token_indices"),
    ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
    ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "target_parameters"),
    ({"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
    ({"use_qalora": True}, "use_qalora"),
    ({"use_bdlora": lora.BdLoraConfig(["q_proj", "k_proj"], ["down_proj"], nblocks=2)}, "use_bdlora"),
    ({"velora_config": {"num_groups": 2}}, "velora_config"),
    ({"monteclora_config": lora.MontecloraConfig()}, "monteclora_config"),
    ({"kasa_config": lora.KasaConfig()}, "kasa_config"),
    ({"ensure_weight_tying": True}, "ensure_weight_tying"),
]
CASES: list[Case] = [
    *(("LORA", {"r": 4, "lora_alpha": 6} | settings, name) for settings, name in LORA_VARIANTS),
    ("HIRA", {"r": 4, "rank_pattern": {"k_proj": 2}}, None),
    ("LOHA", {"r": 4, "alpha": 6, "alpha_pattern": PATTERNS}, None),
    ("LOKR", {"r": 2, "alpha": 6}, None),
    ("LOKR", {"r": 2, "alpha": 6, "decompose_both": True, "alpha_pattern": PATTERNS}, None),
    # At this rank both factors are whole.
    ("LOKR", {"r": 32, "alpha": 8, "rank_pattern": {"k_proj": 64}}, None),
]
# These need data, a quantizer or other adapters to be set up. They are a plain LoRA's tensors under their own config.
CONFIGS_ALONE: list[tuple[dict[str, Any], str]] = [
    *(({"init_lora_weights": start}, start) for start in ["corda", "astra", "lora_ga", "loftq"]),
    ({"arrow_config": lora.ArrowConfig()}, "arrow_config"),
    ({"megatron_config": {"tensor_model_parallel_size": 2}}, "megatron_config"),
]


def demo() -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(DEMO / "language_model", dtype=torch.float32)


def trained(kind: str, settings: dict[str, Any]) -> peft.PeftModel:
    """The demo's language model under an adapter whose parameters have all moved."""
    torch.manual_seed(0)
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**{"target_modules": MODULES} | settings)
    model = peft.get_peft_model(demo(), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += (0.5 if kind == "HIRA" else 0.2 if kind == "LOHA" else 0.1) * torch.randn_like(parameter)
    return model


def convert(programs: Path, adapter: Path) -> subprocess.CompletedProcess[str]:
    command = [programs / "m3-convert", DEMO, "--lora", adapter, "--type", "f32", "--out", adapter / "package"]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def distance_db(adapter: Path) -> float:
    """How near m3's change to the weights is to PEFT's, in the tensor where it is farthest. That is stricter than a
    comparison of the weights themselves."""
    base = demo().state_dict()
    merged = peft.PeftModel.from_pretrained(demo(), adapter).merge_and_unload().state_dict()
    (file,) = (adapter / "package").glob("language_model*.gguf")
    ours = {tensor.name: np.array(tensor.data, np.float64) for tensor in gguf.GGUFReader(file).tensors}
    distances = []
    for name, weights in merged.items():
        change, error = (float(np.linalg.norm(it)) for it in [weights - base[name], ours[name] - weights.numpy()])
        if change or error:
            distances.append(20 * np.log10(max(change, 1e-30) / max(error, 1e-30)))
    return min(distances)


def refusal(programs: Path, adapter: Path, name: str) -> tuple[bool, str]:
    result = convert(programs, adapter)
    is_right = result.returncode == 1 and name in result.stderr.replace(str(adapter), "")
    return is_right, f"refused as {name}" if is_right else f"not refused as {name}: {result.stderr}"


def check(programs: Path, adapter: Path, case: Case) -> tuple[bool, str]:
    kind, settings, name = case
    trained(kind, settings).save_pretrained(adapter, save_embedding_layers=False)
    if name:
        return refusal(programs, adapter, name)
    if (result := convert(programs, adapter)).returncode:
        return False, result.stderr
    db = distance_db(adapter)
    return db >= NEEDED_DB, f"{db:.0f} dB"


def check_config(programs: Path, adapter: Path, settings: dict[str, Any], name: str) -> tuple[bool, str]:
    model = trained("LORA", {})
    model.save_pretrained(adapter)
    vars(model.peft_config["default"]).update(settings)
    model.peft_config["default"].save_pretrained(adapter)
    return refusal(programs, adapter, name)


def main() -> None:
    programs = Path(sys.argv[1])
    warnings.simplefilter("ignore")
    others = [kind for kind in peft.PeftType if all(case[0] != kind for case in CASES)]
    configs = [*CONFIGS_ALONE, *(({"peft_type": kind}, f'"{kind.value}"') for kind in others)]

    # A new variant in PEFT must get a case.
    tried = {key for _, settings, _ in CASES for key in settings} | {key for settings, _ in configs for key in settings}
    variants = {field.name for field in dataclasses.fields(peft.LoraConfig) if field.metadata.get("is_lora_variant")}
    failed = bool(variants - tried)
    if failed:
        print("FAILED: no case has", variants - tried)
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch) / str(number) for number in range(len(CASES) + len(configs)))
        results: list[tuple[object, tuple[bool, str]]] = [
            (case[:2], check(programs, next(folders), case)) for case in CASES
        ]
        results += [(config[0], check_config(programs, next(folders), *config)) for config in configs]
    for what, (is_right, said) in results:
        print("ok    " if is_right else "FAILED", said, str(what)[:150], sep="  ")
        failed |= not is_right
    sys.exit(failed)


if __name__ == "__main__":
    main()
