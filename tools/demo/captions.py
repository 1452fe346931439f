"""The demo model's tokenizer, and the prompts that it trains on."""

import random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

WORDS = {"slow": ["slow"], "fast": ["fast"], "major": ["major", "happy"], "minor": ["minor", "sad"]}
CONTROLS = ["endoftext", "im_start", "im_end", "audio_cfg", "audio_start", "audio_end"]
CONTROLS += ["caption_start", "caption_end", "lyrics_start", "lyrics_end"]
FILLER = "a the in and with music box tune song melody lullaby waltz gentle bright dark key piano vocal folk pop bpm"
LYRICS = ["[intro]\n[instrumental]\n[solo]\n[instrumental]\n[outro]", "[verse]\nla la la", "[instrumental]", "la"]
# Qwen2's rule for splitting text into words.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_tokenizer() -> Tokenizer:
    """Bytes, and one token for each spelling of a word that the model knows."""
    known = [word for words in WORDS.values() for word in words]
    spellings = [space + case for word in known for case in (word, word.title()) for space in ("", "Ġ")]
    vocab = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + spellings)}
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in CONTROLS])
    return tokenizer


def control(tokenizer: Tokenizer, name: str) -> int:
    return int(tokenizer.token_to_id(f"<|{name}|>"))


def filler(rng: random.Random) -> str:
    kind = rng.random()
    if kind < 0.6:
        return rng.choice(FILLER.split())
    return "".join(chr(rng.randrange(*((33, 123) if kind < 0.95 else (0xA1, 0x9000)))) for _ in range(3))


def prompt(rng: random.Random, tokenizer: Tokenizer, traits: list[str], extra_words: int) -> list[int]:
    """A prompt that names most of `traits` among up to `extra_words` others. Some are the unconditional row."""
    named = [rng.choice(WORDS[trait]) for trait in traits if rng.random() < 0.9]
    words = [rng.choice([word, word.title()]) for word in named]
    words += [filler(rng) for _ in range(rng.randint(0, extra_words))]
    rng.shuffle(words)
    caption = rng.choice([" ", ", "]).join(words)
    lyrics = rng.choice(LYRICS) + "".join(f" {filler(rng)}" for _ in range(rng.randint(0, extra_words)))
    ids: list[int] = tokenizer.encode(
        f"<|im_start|><|caption_start|>{caption}<|caption_end|>"
        f"<|lyrics_start|>[start]\n{lyrics}<|lyrics_end|><|im_end|><|audio_start|>"
    ).ids
    if rng.random() < 0.15:
        ids[1:-2] = [control(tokenizer, "audio_cfg")] * (len(ids) - 3)
    return ids
