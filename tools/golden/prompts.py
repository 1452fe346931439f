"""Awkward captions and lyrics: some written out, and some put together at random from awkward parts."""

import random
import re

WRITTEN = [
    (
        "Slow indie folk, warm female vocal",
        "[Verse]\nPaper boats along the gutter\n[Chorus]\nHold the morning, café lights\n",
    ),
    (
        "# Global\n- **BPM:** 92\n* * *key*: A minor\n\n\n---\n• warm    tape\n  + dry drums  ",
        "[Intro] [Guitar SOLO]  \n\n\nla",
    ),
    ("<|bpm 120|> <|  key\tF# major |><|solo|><||> <|im_end|>", "one [Bridge] two ^ three] four [five"),
    ("国风，古筝与笛子，女声", "[主歌]\n月光落在水面上\n\n[ΟΔΟΣ İ]\n夜が明ける 🎵 cafe\u0301"),
    (
        "***very*** **bold *and* more** a*b * c*\x0cnext\u2028line\x1f",
        "  indented\t\n[]\n[[nested]]\nit's 1999, isn't it?!",
    ),
    ("####### seven\n    # four\n#tag\n___\n- - twice", "[Verse\n1]\n[a][b]\n [c] \u00a0\n"),
]
CAPTION_PARTS = [
    "*",
    "**",
    "# ",
    "- ",
    "+ ",
    "---",
    "_",
    "• ",
    " ",
    "    ",
    "\n",
    "\n",
    "\t",
    "\x1c",
    "\x85",
    "<|",
    "|>",
    "é",
    "Folk",
    "9",
]
LYRICS_PARTS = ["[Verse]", "[A b]", "[", "]", " ", " ", " ^ ", "\n", "\n", "\t", "la", "Öl", "(ooh)", "’", "你好", "12"]


def drops_words(lyrics: str) -> bool:
    """Where the reference loses words, m3 differs on purpose."""
    rests = (re.match(r"[ \t]*(?:\[[^\]]+\][ \t]*)+(.*)", line) for line in lyrics.split("\n"))
    return any(rest and any(map(str.isalnum, rest[1])) for rest in rests)


def texts(count: int) -> list[tuple[str, str]]:
    generator = random.Random(0)
    found = list(WRITTEN)
    while len(found) < count:
        caption, lyrics = ("".join(generator.choices(parts, k=14)) for parts in (CAPTION_PARTS, LYRICS_PARTS))
        if caption.strip() and lyrics.strip() and not drops_words(lyrics):
            found.append((caption, lyrics))
    return found
