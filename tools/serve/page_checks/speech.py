"""The page for speech."""

import base64
import shutil
from itertools import pairwise
from pathlib import Path

from selenium.webdriver import Keys

from .page import Page
from .server import until

CLIPS = Path(__file__).resolve().parents[3] / "tests/higgs/clips"
LONG = "document.querySelector('#text').value = 'The keeper climbed the stairs and lit the lamp. '.repeat(600)"
NEWEST = ".result:first-child"
MARKUP = "<img src=x onerror=alert(1)> Hello there."

# Notes each stretch that the page plays: when, for how long, how loud, and what its card said then.
LISTEN = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  const status = document.querySelector(".result").dataset.status;
  played.push({ when, status, seconds: this.buffer.duration, peak: Math.max(...this.buffer.getChannelData(0)) });
  window.context = this.context;
  start.call(this, when);
};
"""

RECORD = """
const context = new AudioContext(), tone = new OscillatorNode(context), sink = context.createMediaStreamDestination();
tone.connect(sink);
tone.start();
const recorder = new MediaRecorder(sink.stream, { mimeType: arguments[0] }), reader = new FileReader();
recorder.ondataavailable = (event) => reader.readAsDataURL(event.data);
reader.onload = () => arguments[1](reader.result);
recorder.start();
const poll = setInterval(() => context.currentTime > 0.7 && (clearInterval(poll), recorder.stop()), 20);
"""


def begin(page: Page) -> None:
    voices = page.server.folder / "voices"
    voices.mkdir()
    shutil.copy(CLIPS / "aac.m4a", voices / "Ann.m4a")
    page.server.model = ["--demo", "--speech", "--voices", str(voices)]
    page.server.restart()
    page.open()
    page.run(LISTEN)


def speak(page: Page, status: str | None) -> None:
    cards = len(page.all(".result"))
    page.click("#speak:enabled")
    until(lambda: len(page.all(".result")) > cards, "a new card")
    page.one(f"{NEWEST}[data-status={status}]" if status else NEWEST)


def metric(page: Page, line: str) -> None:
    until(lambda: f"{line}\n".encode() in page.server.send("GET", "/metrics"), line)


def check_speech_has_a_voice_and_a_tag(page: Page) -> None:
    begin(page)
    assert page.values("voice") == ["Ann"]
    page.choose("[name=voice]", "nova")
    page.fill("#speech", seed=7, speed=1.5, text=MARKUP)
    page.press(Keys.LEFT * 3)
    page.click("#tags summary")
    page.click("#tags [aria-label=sfx] button")
    text = MARKUP.replace("there", "<|sfx:laughter|>there")
    assert page.values("text") == [text]
    page.one("#text").send_keys(Keys.CONTROL, "z")
    assert page.values("text") == [MARKUP]
    page.one("#text").send_keys(Keys.CONTROL, Keys.SHIFT, "z")

    speak(page, "done")
    assert page.texts(".result h3") == [MARKUP] and not page.all(".result img")
    wav = page.download(".download").read_bytes()
    assert wav == page.server.send("POST", "audio/speech", {"input": text, "voice": "nova", "seed": 7, "speed": 1.5})
    seconds = (len(wav) - 44) / 48_000
    assert abs(sum(part["seconds"] for part in page.run("return played")) - seconds) < 1e-3
    until(lambda: abs((page.player("duration || 0")) - seconds) < 1e-3, "its file")
    page.reload()
    assert page.values("text", "voice", "seed") == [text, "nova", "7"]


def check_speech_plays_while_it_is_made_and_stops(page: Page) -> None:
    begin(page)
    page.run(LONG)
    speak(page, "running")
    until(lambda: page.run("return window.context?.currentTime > played[0]?.when + 0.2"), "sound")
    assert page.all(f"{NEWEST}[data-status=running]"), "it was whole before it was heard"
    played = page.run("return played")
    assert max(part["peak"] for part in played) > 0.1
    assert all(b["when"] >= a["when"] + a["seconds"] - 1e-6 for a, b in pairwise(played))
    speak(page, "running")
    page.one(".result:last-child[data-status=stopped] .download")
    metric(page, 'm3_jobs_ended_total{status="cancelled"} 1')
    page.click(f"{NEWEST} .halt")
    page.one(f"{NEWEST}[data-status=stopped] .download")
    until(lambda: page.run("return context.state") == "closed", "silence")
    metric(page, 'm3_jobs_ended_total{status="cancelled"} 2')


def check_speech_that_waits_is_stopped_on_the_server(page: Page) -> None:
    begin(page)
    page.server.send("POST", "jobs", {"text": "On and on. " * 50_000})
    metric(page, 'm3_jobs{status="running"} 1')
    page.run(LONG)
    speak(page, None)
    metric(page, 'm3_jobs{status="queued"} 1')
    page.click(".halt")
    page.sees(".result .status", "Stopped")
    metric(page, 'm3_jobs_ended_total{status="cancelled"} 1')
    # A short text does not wait for the book.
    page.fill("#speech", text="Hello.")
    speak(page, "done")
    assert page.server.jobs()[0]["status"] == "running" and not page.all(".error")


def check_speech_clones_what_the_browser_records_with_consent_each_time(page: Page) -> None:
    begin(page)
    page.choose("[name=voice]", "")
    kinds = page.run(
        "return ['audio/webm', 'audio/mp4', 'audio/ogg'].filter((it) => MediaRecorder.isTypeSupported(it))"
    )
    assert len(kinds) > 1
    for seed, kind in enumerate(kinds):
        url = page.browser.execute_async_script(RECORD, kind)
        clip = page.server.folder / f"clip{seed}"
        clip.write_bytes(base64.b64decode(url.split(";base64,")[1]))
        page.one("[name=clip]").send_keys(str(clip))
        page.fill("#speech", text="Hello.", words="A tone.", seed=seed)
        assert not page.run("return document.querySelector('#speech').checkValidity()"), "it asks for consent"
        page.click("[name=consent]")
        speak(page, "done")
        body = {"input": "Hello.", "ref_audio": url, "ref_text": "A tone.", "seed": seed}
        assert page.download(f"{NEWEST} .download").read_bytes() == page.server.send("POST", "audio/speech", body)
    page.look("speech")
    page.reload()
    assert page.values("voice", "words") == ["", "A tone."]


def check_speech_asks_for_a_new_key_in_place(page: Page) -> None:
    begin(page)
    page.fill("#speech", text="Hello.")
    page.server.key = "another"
    page.server.restart()
    page.click("#speak")
    page.sees("#sign-in .error", "key has changed")
    page.one("#sign-in input").send_keys("another", Keys.ENTER)
    page.one(".result[data-status=done]")


def check_speech_shows_refusals_and_the_notices_on_a_phone(page: Page) -> None:
    begin(page)
    with page.sized(390, 700):
        page.fill("#speech", text="<|emotion:glee|>Hello.")
        page.click("#speak")
        page.sees("#problem", "no control tag <|emotion:glee|>")
        page.sees_error_by("#problem", "#text")
        page.photograph("speech-error-390")
        assert not page.all(".result")
        page.run("scrollTo(0, document.body.scrollHeight)")
        assert all(words in page.one("#terms").text for words in ["not speech", "non-commercial", "explicit consent"])
        assert page.run("return scrollY > 0 && document.querySelector('#terms').getBoundingClientRect().top >= 0")
