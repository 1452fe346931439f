"""The node that speaks."""

from typing import Any

import m3
from m3.comfy import _node
from m3.comfy._memory import Loaded
from m3.comfy._node import NODE_ID, Audio, Inputs, Node, choice, from_audio, number, seed, socket, to_audio
from m3.comfy._status import reporting

_ANY_VOICE = "(the seed decides)"
_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"


class Speak(Node):
    TITLE = "Speak (m3)"
    DESCRIPTION = (
        "Speaks a text with Higgs Audio v3, which is for research and non-commercial use only. "
        "Cloning a voice needs the speaker's explicit consent."
    )
    RETURN_TYPES = ("AUDIO", "M3_TAKE")
    RETURN_NAMES = ("audio", "take")
    OUTPUT_TOOLTIPS = ("The speech, in mono.", "The speech with its recipe, to save.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs = {
            "speaker": socket("M3_SPEAKER", "From m3's loader of Higgs Audio."),
            "text": _node.text("Plain text or Markdown, with any tags such as <|emotion:elation|>.", multiline=True),
            "voice": choice(
                [_ANY_VOICE, *_STOCK_VOICES.split()], "A stock voice. A connected voice_ref takes its place."
            ),
            "reference_text": _node.text("What voice_ref says, if you know."),
            "seed": seed("Decides the delivery, and the voice if nothing else does."),
            "speed": number(1, 0.25, 4, 0.05, "Stretches the finished audio, at the same pitch."),
            "temperature": number(0.8, 0, 2, 0.05, "Higher is more varied. 0 takes the likeliest code."),
        }
        clip = socket("AUDIO", "Up to 100 s of a voice to clone. You need the speaker's explicit consent.")
        return {"required": inputs, "optional": {"voice_ref": clip}, "hidden": NODE_ID}

    def run(
        self,
        node: str,
        speaker: Loaded[m3.Speaker],
        voice: str,
        reference_text: str,
        voice_ref: Audio | None = None,
        **options: Any,
    ) -> tuple[Audio, m3.Speech]:
        if voice_ref is not None:
            options |= {"voice_ref": from_audio(voice_ref), "reference_text": _node.unless_blank(reference_text)}
        elif voice != _ANY_VOICE:
            options["voice"] = voice
        with reporting(node) as progress, speaker.in_use() as model:
            speech = model.speak(progress=progress, **options)
        return to_audio(speech), speech
