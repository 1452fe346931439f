#!/usr/bin/env python3
"""Transcribe songs or speech with Whisper, and score each against the words that it was meant to have.

A song may end before its lyrics do, so only the words up to the last line that was heard count. The score is the share
of those words that Whisper heard, in their order. With no text given, the lyrics are those of the recipe beside the audio.

It needs tools/requirements.txt.
"""

import argparse
import json
import re
import sys
import unicodedata
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex
import soundfile
import soxr
from rapidfuzz.distance import LCSseq, Levenshtein

RATE = 16_000
WHISPER_WINDOW = 30 * RATE
LONGEST_SECONDS = 3600

# Fewer words of a line than this may be heard by chance, anywhere in the lyrics.
ANCHOR = 3

# Section tags, and Higgs Audio's control tags.
TAG = re.compile(r"\[[^\]\n]*\]|<\|[^|]*\|>")
# Scripts that put no spaces between words are scored by the character.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
WORD = regex.compile(rf"[{UNSPACED}]|[\p{{L}}\p{{N}}\p{{M}}--[{UNSPACED}]]+", regex.V1)


@dataclass
class Score:
    score: float
    word_error_rate: float
    words_heard: int
    words_counted: int
    last_line_heard: int
    lines: int
    transcript: str


def words(text: str) -> list[str]:
    return list(WORD.findall(re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())))


def lines_of(text: str) -> list[list[str]]:
    """A sentence counts as a line too, since a text for speech may have no others."""
    lines = map(words, re.split(r"[\n\u3002\uff01\uff1f]|[.!?]\s", TAG.sub(" ", text)))
    return [line for line in lines if line]


def score(lines: list[list[str]], transcript: str) -> Score:
    """A line was heard if it adds half of its words to the match, so a chorus that was sung once counts once."""
    heard, expected, last, matched = words(transcript), list[str](), 0, 0
    for number, line in enumerate(lines, 1):
        expected += line
        gain = LCSseq.similarity(expected, heard) - matched
        matched += gain
        if 2 * gain >= len(line) and (gain >= ANCHOR or (last == number - 1 and gain >= min(2, len(line)))):
            last = number
    counted = [word for line in lines[: last or len(lines)] for word in line]
    matched, errors = LCSseq.similarity(counted, heard), Levenshtein.distance(counted, heard)
    return Score(matched / len(counted), errors / len(counted), matched, len(counted), last, len(lines), transcript)


def expected_lines(audio: Path, args: argparse.Namespace) -> list[list[str]]:
    source = args.text_file or args.recipe or audio.with_suffix(".json")
    try:
        text = source.read_text("utf-8-sig") if args.text is None else args.text
        lines = lines_of(text if args.text is not None or args.text_file else json.loads(text)["lyrics"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(
            f"error: cannot read the words of {audio} from {source} ({error}); give a --recipe, or --text in UTF-8"
        )
    return lines or sys.exit(f"error: {audio} is meant to have no words, so there is nothing to score")


def read_audio(path: Path) -> np.ndarray:
    try:
        if not 0 < soundfile.info(path).duration <= LONGEST_SECONDS:
            sys.exit(f"error: {path} is empty, or over {LONGEST_SECONDS} s long; give a shorter piece of audio")
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        sys.exit(f"error: cannot read {path} ({error}); give a WAV, FLAC or MP3 file")
    mono: np.ndarray = soxr.resample(samples.mean(1), rate, RATE)
    return mono


class Whisper:
    def __init__(self, name: str, language: str | None) -> None:
        # These take seconds to import, which a mistake in the arguments need not wait for.
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        self.processor = transformers.WhisperProcessor.from_pretrained(name)
        model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
        self.model, self.language = model.to("cuda" if torch.cuda.is_available() else "cpu"), language

    def transcribe(self, samples: np.ndarray) -> str:
        padded = np.pad(samples, (0, max(0, WHISPER_WINDOW - len(samples))))
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        inputs = self.processor(padded, sampling_rate=RATE, return_tensors="pt", **whole).to(self.model.device)
        tokens = self.model.generate(**inputs, language=self.language, return_timestamps=True)
        return str(self.processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, nargs="+", help="WAV, FLAC or MP3 files")
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--recipe", type=Path, help="take the lyrics from this recipe")
    given.add_argument("--text", help="the words that were to be sung or spoken")
    given.add_argument("--text-file", type=Path)
    parser.add_argument("--model", default="openai/whisper-large-v3-turbo", help="a hub id or a folder (%(default)s)")
    parser.add_argument("--language", help="such as en or zh; by default Whisper guesses")
    parser.add_argument("--min-score", type=float, default=0.0, help="exit with 1 below this, from 0 to 1")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")
    args = parser.parse_args()
    if not 0 <= args.min_score <= 1:
        parser.error("--min-score is from 0 to 1")

    jobs = [(path, expected_lines(path, args), read_audio(path)) for path in args.audio]
    try:
        whisper = Whisper(args.model, args.language)
    except OSError as error:
        sys.exit(f"error: cannot load --model {args.model}: {error}")
    low = []
    for path, lines, samples in jobs:
        try:
            result = score(lines, whisper.transcribe(samples))
        except ValueError as error:
            sys.exit(f"error: Whisper refuses {path}, or the --language: {error}")
        summary = f"{result.words_heard} of {result.words_counted} words; last line heard: {result.last_line_heard} of {result.lines}"
        print(
            json.dumps({"audio": str(path)} | asdict(result))
            if args.json
            else f"{path}: {result.score:.0%} ({summary})"
        )
        low += [str(path)] if result.score < args.min_score else []
    if low:
        sys.exit(f"error: below --min-score {args.min_score}: {', '.join(low)}")


if __name__ == "__main__":
    main()
