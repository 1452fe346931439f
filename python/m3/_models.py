"""The two models."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from m3._errors import error
from m3._events import Audio, Callback, Notice, Progress, Samples
from m3._native import Session, Task
from m3._options import LoadOptions, SongOptions, SpeechOptions, StrPath, as_list, as_word, check_keywords, to_json
from m3._takes import Speech, Take
from m3._tasks import finish, follow, result

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Sound = TypeVar("Sound", Take, Speech)
Clip = tuple[bytes, int]


class _Loaded:
    variant: str
    """The variant that was opened. A recipe's takes its place for that call, unless this one was named."""
    backend: str
    """`cpu`, `cuda` or `wgpu`."""
    device: str
    """The processor or the card, in words."""
    sample_rate: int

    def __init__(self, model: StrPath | None, progress: Callback | None, options: Mapping[str, object]) -> None:
        self._session = Session()
        self._tasks: WeakSet[Task] = WeakSet()
        where = None if model is None else os.path.expanduser(model)
        vars(self).update(result(self._session.load(isinstance(self, Speaker), where, to_json(options)), progress))

    def _stream(
        self, kind: type[Sound], fields: str, clip: Clip | None = None
    ) -> Generator[Progress | Notice | Audio | Sound, None, None]:
        import numpy as np

        shape = (-1, 2) if kind is Take else (-1,)
        heard: defaultdict[int, bytearray] = defaultdict(bytearray)

        def as_samples(data: bytearray) -> Samples:
            return np.frombuffer(data, np.float32).reshape(shape)

        task = self._session.make(fields, clip)
        self._tasks.add(task)
        with closing(follow(task)) as events:
            for event in events:
                if not isinstance(event, tuple):
                    yield event
                    continue
                said, data = event
                if said["event"] == "audio":
                    heard[said["take"]] += data
                    yield Audio(said["take"], as_samples(bytearray(data)))
                elif said["event"] == "take":
                    audio = as_samples(heard.pop(said["take"], bytearray()))
                    yield kind(audio, self.sample_rate, said["seed"], _number=said["take"], _made=said["made"])

    def unload(self) -> None:
        """Frees the device's memory, once any work that is under way has ended. The next call loads the model again."""
        result(self._session.unload())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A stream that was left half read would otherwise be waited for.
        for task in list(self._tasks):
            task.cancel()
        self.unload()

    def __reduce__(self) -> Any:
        raise TypeError(f"an m3.{type(self).__name__} cannot be pickled; load one in each process")

    def __repr__(self) -> str:
        return f"<m3.{type(self).__name__}: {self.variant} on {self.device}>"


class Model(_Loaded):
    """MiniMax Music 3, on a GPU or the CPU. Calls from several threads take turns. A `with` block stops and unloads it.

    `model` is a package's folder, `OWNER/NAME[@REVISION][:VARIANT]` on the hub, or a hub page's address. With none it is
    the package that `convert` writes by default. `demo=True` takes a built-in toy, a music box that does not sing.
    `progress` hears of any download. The weights go to the device when the first song needs them.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        demo: bool = False,
        progress: Callback | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        check_keywords(options, LoadOptions)
        super().__init__(model, progress, {**options, "demo": demo})

    def generate(
        self,
        caption: str | None = None,
        lyrics: str | None = None,
        *,
        progress: Callback | None = None,
        **options: Unpack[SongOptions],
    ) -> list[Take]:
        """Makes a song, or several `takes` of one.

        `caption` describes the music. `lyrics` are the words, under tags such as `[verse]`; give `instrumental=True`
        for none. Both may be left out with `replay`, `continue_` or `replace`, which start from an earlier take.

        `progress` is called on this thread. If it raises an exception, the work stops, and the model stays usable.
        """
        takes: list[Take] = finish(self.stream(caption, lyrics, **options), progress)
        return sorted(takes, key=lambda take: take._number)

    def stream(
        self, caption: str | None = None, lyrics: str | None = None, **options: Unpack[SongOptions]
    ) -> Generator[Progress | Notice | Audio | Take, None, None]:
        """Does what `generate` does, and yields the audio as it is rendered, and each `Take` when it is whole.

        The work does not wait for the reader. Closing or dropping the generator stops it.
        """
        check_keywords(options, SongOptions)
        fields: dict[str, object] = {"caption": caption, "lyrics": lyrics, **options}
        for name in ("replay", "continue_", "replace"):
            source = fields.get(name)
            if isinstance(source, Take | Mapping):
                fields[name] = (
                    {"recipe": source.recipe, "lrc": source.lrc}
                    if isinstance(source, Take)
                    else {"recipe": dict(source)}
                )
        if fields.get("lora") is not None:
            fields["lora"] = [as_word(adapter) for adapter in as_list(fields["lora"])]
        return self._stream(Take, to_json(fields))


class Speaker(_Loaded):
    """Higgs Audio v3, which is for research and non-commercial use only. It is loaded and unloaded as a `Model` is.

    `voices` is a folder of clips, `NAME.wav` or the like, each with any words in `NAME.txt`. `demo=True` takes a built-in
    toy that hums and cannot speak.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        demo: bool = False,
        voices: StrPath | None = None,
        progress: Callback | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        check_keywords(options, LoadOptions)
        super().__init__(model, progress, {**options, "demo": demo, "voices": voices})

    def speak(
        self, text: str | None = None, *, progress: Callback | None = None, **options: Unpack[SpeechOptions]
    ) -> Speech:
        """Speaks plain text, Markdown or HTML, which may hold control tags such as `<|emotion:elation|>`.

        With `replay` in place of the text, it makes earlier speech again, and draws the pieces in `redo` anew.

        `progress` is called on this thread. If it raises an exception, the work stops, and the speaker stays usable.
        """
        spoken: list[Speech] = finish(self._speak(text, options, live=False), progress)
        return spoken[0]

    def stream(
        self, text: str | None = None, **options: Unpack[SpeechOptions]
    ) -> Generator[Progress | Notice | Audio | Speech, None, None]:
        """Does what `speak` does, and yields the audio as it is drawn, and at the end the whole `Speech`.

        The first piece is heard at once, so it is not drawn again if it turns out badly. Closing or dropping the
        generator stops the work.
        """
        return self._speak(text, options, live=True)

    def _speak(
        self, text: str | None, options: SpeechOptions, live: bool
    ) -> Generator[Progress | Notice | Audio | Speech, None, None]:
        check_keywords(options, SpeechOptions)
        fields: dict[str, Any] = {"text": text, "live": live, **options}
        if isinstance(earlier := fields.get("replay"), Speech):
            fields["replay"] = {"recipe": earlier.recipe}
            # A recipe has its speed only once it is saved.
            fields["speed"] = fields.get("speed") or earlier._made["speed"]
        clip = _clip(*fields.pop("voice_ref")) if isinstance(fields.get("voice_ref"), tuple) else None
        return self._stream(Speech, to_json(fields), clip)


def _clip(samples: Any, sample_rate: int) -> Clip:
    import numpy as np

    samples = np.asarray(samples)
    if samples.dtype.kind != "f" or not (samples.ndim == 1 or samples.ndim == 2 and 1 <= samples.shape[1] <= 8):
        raise error("invalid", "voice_ref needs floats, shaped [samples] or [samples, channels]", "voice_ref")
    if not 0 < sample_rate < 2**32:
        raise error("invalid", "voice_ref needs its sample rate in Hz", "voice_ref")
    mono = samples.mean(axis=1) if samples.ndim == 2 else samples
    return mono.astype(np.float32).tobytes(), int(sample_rate)
