#!/usr/bin/env python3
"""Write the traces and the tensor list in tests/higgs, by running transformers' classes on seeded weights.

transformers has Qwen3 and the codec, but no class for Higgs Audio v3. So the prompt, the table of codes, the delay
pattern and the sampler are written here a second time, with m3's random numbers. Needs tools/requirements.txt.
"""

import argparse
import json
import lzma
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import seeded
import torch
import torchaudio
import transformers
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[2]
RELEASED = json.loads((ROOT / "model/sidecars/higgs.json").read_text())
# As in convert/src/synthetic/higgs.rs.
TINY_LM = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY_LM |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TINY_HUBERT = {"conv_dim": 32, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
TINY_HUBERT |= {"num_attention_heads": 2, "num_conv_pos_embeddings": 20, "num_conv_pos_embedding_groups": 4}
TINY_CODEC = {"codebook_dim": 32, "encoder_hidden_size": 2, "decoder_hidden_size": 64, "acoustic_size": 16}
TTS, AUDIO, TEXT, REF_AUDIO, REF_TEXT, ELATION = range(257, 263)

WEIGHT_SEED, CODEBOOKS, BEGIN, END = 1, 8, 1024, 1025
TABLES = "tied.embedding.modality_embeddings.0."
WORDS = "Hello."


@dataclass
class Case:
    temperature: float
    top_k: int
    top_p: float
    # The row at which the first codebook is made to end.
    frames: int
    clip_rate: int = 0
    clip_samples: int = 0
    transcript: str = ""
    seed: int = 7


CASES = {
    "no_clip": Case(0.8, 50, 1.0, 22),
    # Filled up to 24,000 samples, which the acoustic encoder takes as they are; and 24,500, which it takes padded.
    "short_clip": Case(0.4, 0, 0.7, 9, 16_000, 14_000, "A clip."),
    "padded_clip": Case(1.0, 30, 0.8, 8, 44_100, 45_018),
}


def qwen3_config(sizes: dict[str, Any]) -> Any:
    sizes = RELEASED["language_model"] | sizes
    del sizes["semantic_vocab_size"]
    rope = {"rope_theta": sizes.pop("rope_theta"), "rope_type": "default"}
    return transformers.Qwen3Config(**sizes, rope_parameters=rope, tie_word_embeddings=True)


def codec(sizes: dict[str, Any]) -> Any:
    sizes = RELEASED["codec"] | sizes
    dac = {key: sizes[key] for key in ("encoder_hidden_size", "decoder_hidden_size")}
    dac |= {"downsampling_ratios": sizes["ratios"], "upsampling_ratios": sizes["ratios"]}
    config = transformers.HiggsAudioV2TokenizerConfig(
        target_bandwidths=[0.5, 1, 1.5, 2],
        codebook_dim=sizes["codebook_dim"],
        acoustic_model_config=dac | {"hidden_size": sizes["acoustic_size"]},
        semantic_model_config=sizes["hubert"] | {"conv_dim": [sizes["hubert"]["conv_dim"]] * 7},
    )
    return transformers.HiggsAudioV2TokenizerModel(config)


def draw(component: str, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    name = name.replace("semantic_model.", "hubert.").replace("parametrizations.weight.original", "weight_")
    name = name.replace("weight_0", "weight_g").replace("weight_1", "weight_v")
    return torch.from_numpy(seeded.weight(WEIGHT_SEED, component, name, shape)).bfloat16().float()


def seed(model: Any, component: str, prefix: str = "") -> Any:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: draw(component, prefix + name, shape) for name, shape in shapes.items()})
    return model.eval()


def encode(model: Any, case: Case) -> dict[str, torch.Tensor]:
    # Noise that swells, with an offset, so that neither time nor the mean can be mistaken.
    clip = seeded.normal(case.seed, 0, case.clip_samples) * np.arange(case.clip_samples) / case.clip_samples * 0.2
    audio = torchaudio.functional.resample(torch.from_numpy(clip + 0.02).float(), case.clip_rate, 24_000)
    audio = torch.nn.functional.pad(audio, (0, max(24_000 - len(audio), 0)))
    seams: dict[str, torch.Tensor] = {}
    with (
        model.fc.register_forward_hook(lambda _, __, output: seams.update(features=output[0])),
        model.acoustic_encoder.register_forward_pre_hook(lambda _, x: print(len(audio), "->", x[0].shape[-1])),
    ):
        seams["clip_codes"] = model.encode(audio[None, None]).audio_codes[0].T
    return seams


def sample(logits: torch.Tensor, case: Case, row: int, codebook: int) -> int:
    logits = logits.double() / case.temperature
    if case.top_k:
        logits = transformers.TopKLogitsWarper(case.top_k)(None, logits[None])[0]
    if case.top_p < 1:
        logits = transformers.TopPLogitsWarper(case.top_p)(None, logits[None])[0]
    return int((logits.numpy() + seeded.gumbel(case.seed, codebook << 24 | row, 0, len(logits))).argmax())


def speak(lm: Any, table: torch.Tensor, model: Any, case: Case) -> dict[str, torch.Tensor]:
    def text(*ids: int) -> torch.Tensor:
        return lm.embed_tokens(torch.tensor(ids))

    def audio(rows: torch.Tensor) -> torch.Tensor:
        return table[rows + (END + 1) * torch.arange(CODEBOOKS)].sum(1)

    seams, prompt = encode(model, case) if case.clip_samples else {}, [text(TTS)]
    if case.transcript:
        prompt.append(text(REF_TEXT, *case.transcript.encode()))
    if case.clip_samples:
        columns = [[BEGIN] * c + codes + [END] * (7 - c) for c, codes in enumerate(seams["clip_codes"].T.tolist())]
        prompt += [text(REF_AUDIO), audio(torch.tensor(columns).T)]
    prompt.append(text(TEXT, ELATION, *WORDS.encode(), AUDIO))

    rows, states = [], []
    for row in range(case.frames + 7):
        states.append(lm(inputs_embeds=torch.cat(prompt)[None]).last_hidden_state[0, -1])
        logits = (table @ states[-1]).view(CODEBOOKS, -1)
        codes = [sample(logits[c], case, row, c) if c <= row else BEGIN for c in range(CODEBOOKS)]
        assert codes[0] != END, "it ended by chance; change the seed"
        rows.append([END, *codes[1:]] if row == case.frames else codes)
        prompt.append(audio(torch.tensor(rows[-1:])))
    frames = torch.tensor([[rows[frame + c][c] for frame in range(case.frames)] for c in range(CODEBOOKS)])
    assert frames.max() < BEGIN, "a mark lies inside the audio; change the seed"
    seams |= {"states": torch.stack(states), "last_logits": logits, "rows": torch.tensor(rows)}
    return seams | {"audio": model.decode(frames[None]).audio_values[0, 0].clamp(-1, 1)}


def released_tensors() -> dict[str, tuple[int, ...]]:
    """The checkpoint's names and shapes: those of the two classes, the tables and their copies, and one of HuBERT's."""
    with torch.device("meta"):
        lm, model = transformers.Qwen3Model(qwen3_config({})).state_dict(), codec({}).state_dict()
    text, table = tuple(lm.pop("embed_tokens.weight").shape), (CODEBOOKS * (END + 1), len(lm["norm.weight"]))
    shapes = {f"body.{name}": tuple(tensor.shape) for name, tensor in lm.items()}
    shapes |= {f"{TABLES}model.{name}": tuple(tensor.shape) for name, tensor in model.items()}
    shapes |= {f"{TABLES}model.semantic_model.masked_spec_embed": (768,), f"{TABLES}embedding.weight": table}
    shapes |= {"tied.embedding.text_embedding.weight": text, "tied.head.text_head.weight": text}
    return dict(sorted((shapes | {"tied.head.modality_heads.0.weight": table}).items()))


def write_checkpoint(folder: Path) -> None:
    """The released model's size, with a seeded codec, and a language model that repeats a block of values."""
    shapes, header, offset = released_tensors(), {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [offset, offset := offset + 2 * math.prod(shape)],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    block = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            count, part = math.prod(shape), name.removeprefix(f"{TABLES}model.")
            values = draw("codec", part, shape).flatten() if part != name else block + ("norm" in name)
            data = values.bfloat16().view(torch.int16).numpy()
            file.writelines(data[: count - start].data for start in range(0, count, len(data)))

    config = {"model_type": "higgs_multimodal_qwen3", "text_config": qwen3_config({}).to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads(lzma.decompress((ROOT / "tests/golden/tokenizer.json.xz").read_bytes()))
    for token, name in zip(
        tokenizer["added_tokens"][-5:], ["tts", "audio", "text", "ref_audio", "ref_text"], strict=True
    ):
        token["content"] = f"<|{name}|>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="instead, write a 9.3 GB checkpoint of untrained weights here")
    if folder := parser.parse_args().checkpoint:
        return write_checkpoint(folder)

    lines = (f"{name}\t{'x'.join(map(str, shape))}\n" for name, shape in released_tensors().items())
    (ROOT / "tests/higgs/inventory.tsv").write_text("".join(lines))
    lm = seed(transformers.Qwen3Model(qwen3_config(TINY_LM)), "language_model", "model.")
    table = draw("language_model", "audio_table.weight", (CODEBOOKS * (END + 1), TINY_LM["hidden_size"]))
    model = seed(codec(TINY_CODEC | {"hubert": TINY_HUBERT}), "codec")
    for name, case in CASES.items():
        seams = {key: value.float().contiguous() for key, value in speak(lm, table, model, case).items()}
        save_file(seams, ROOT / f"tests/higgs/traces/{name}.safetensors", {"case": json.dumps(asdict(case))})
        print(name, {key: (tuple(value.shape), round(float(value.std()), 3)) for key, value in seams.items()})


if __name__ == "__main__":
    main()
