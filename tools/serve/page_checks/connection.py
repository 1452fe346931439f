"""The key, many tabs, and a server that is down, hangs or has lost a file."""

import shutil
import signal

from demo_server import KEY
from selenium.webdriver import Keys

from .page import Page, card
from .server import until


def check_a_wrong_or_foreign_key_can_be_corrected(page: Page) -> None:
    page.visit()
    page.one("[name=key]").send_keys("wrong", Keys.ENTER)
    page.sees("#sign-in .error", "not this server's key")
    page.one("[name=key]").send_keys("ключ")
    assert not page.all("#sign-in .error")
    page.press(Keys.ENTER)
    page.sees("#sign-in .error", "only Latin letters")
    # An earlier release stored such a key.
    page.run("sessionStorage['m3.key'] = 'ключ'")
    page.open()
    assert page.run("return sessionStorage['m3.key']") == KEY


def check_a_new_key_is_asked_for_in_place(page: Page) -> None:
    page.open()
    page.write_a_song()
    page.run("window.isSameLoad = true")
    page.server.key = "another"
    page.server.restart()
    page.sees("#sign-in .error", "key has changed")
    page.one("#sign-in input").send_keys("another", Keys.ENTER)
    page.gone("#outage")
    page.hear(page.make())
    assert page.run("return window.isSameLoad")


def check_a_song_whose_reply_is_lost_is_made_once(page: Page) -> None:
    lose = """
    let [left, own] = [arguments[0], window.fetch.bind(window)];
    window.fetch = async (path, options) => {
      const response = await own(path, options);
      return path === "v1/jobs" && left-- > 0 ? Promise.reject(new TypeError()) : response;
    };
    """
    page.open()
    page.write_a_song()
    page.run(lose, 1)
    page.make()
    assert len(page.server.jobs()) == 1 and not page.all("#problem")

    page.run(lose, 99)
    page.submit()
    page.sees("#problem", "cannot be reached")
    page.reload()
    page.submit()
    page.hear(page.new_job(1))
    assert len(page.server.jobs()) == 2
    page.make()
    assert len(page.server.jobs()) == 3, "the same song can be asked for again"


def check_seven_tabs_all_work(page: Page) -> None:
    page.open()
    first = page.browser.current_window_handle
    tabs = [page.open_tab() for _ in range(6)]
    job = page.server.song()
    page.click(f"{card(job)}[data-status=done] .play")
    page.hear(job)
    page.browser.switch_to.window(first)
    page.click(f"{card(job)}[data-status=done] .play")
    page.hear(job)
    # A paused song can hold a connection too.
    page.browser.switch_to.window(tabs[-1])
    until(lambda: not page.player("hasAttribute('src')"), "the other tab to let go of its song")
    page.browser.switch_to.window(first)
    # The tab that opened the shared stream may go.
    page.browser.close()
    page.browser.switch_to.window(tabs[0])
    page.one(card(page.server.song()))


def check_a_browser_with_no_shared_workers_follows_too(page: Page) -> None:
    with page.preloading("delete window.SharedWorker"):
        page.open()
    assert not page.run("return 'SharedWorker' in window")
    job = page.server.song()
    page.one(f"{card(job)}[data-status=done]")

    # Music that an outage cuts off goes on after it.
    page.server.stop()
    # The notice moves the page down, so it must not come during the click.
    page.one("#outage")
    page.click(".play")
    page.sees(".take .trouble", "cannot be reached")
    page.server.start()
    page.hear(job)
    assert not page.all(".trouble")


def check_an_outage_shows_and_a_reconnect_keeps_the_list_and_the_music(page: Page) -> None:
    server = page.server
    oldest = server.submit(duration=15, min_duration=15, steps=1, format="mp3")
    fillers = [server.submit(duration=0.04, steps=1) for _ in range(22)]
    for job in [oldest, *fillers]:
        server.wait(job)
    busy = server.occupy()
    page.open()
    page.write_a_song()
    page.click("#older")
    page.click(f"{card(oldest)} .play")
    page.hear(oldest)
    # So that it still plays however long the rest takes.
    page.run("document.querySelector('audio').playbackRate = 0.25")

    server.stop()
    outage = page.one("#outage")
    top = page.run("return [scrollY, arguments[0].getBoundingClientRect().top]", outage)
    assert top[0] > 1000 and 0 <= top[1] < 100, "the notice is in view, far down the page"
    assert page.texts(f"{card(busy)} .status") == ["No connection"] and not page.all("progress")
    page.submit()
    page.sees("#problem", "cannot be reached")

    shutil.rmtree(server.songs / fillers[0])
    server.start()
    page.gone("#outage, #problem")
    page.sees(f"{card(busy)} .status", "Making")
    assert len(page.all(".job")) == 23 and not page.all(card(fillers[0]))
    page.hear(oldest, past=page.player("currentTime"))
    assert not page.player("paused")


def check_a_server_that_hangs_shows(page: Page) -> None:
    page.open()
    page.server.process.send_signal(signal.SIGSTOP)
    page.sees("#outage", "not answering")
    page.server.process.send_signal(signal.SIGCONT)
    page.gone("#outage")


def check_a_missing_file_and_failed_fetches_show(page: Page) -> None:
    page.open()
    page.fail_fetches("/waveform")
    job = page.server.song()
    page.one(f"{card(job)}[data-status=done]")
    page.sees(".unfetched", "The waveform could not be loaded")
    page.fail_fetches("jobs?")
    page.click(".unfetched button")
    page.gone(".unfetched")
    page.one("#search").send_keys("folk")
    page.sees("#library-problem", "cannot be reached")
    page.fail_fetches("")
    page.gone("#library-problem")

    audio = page.server.songs / job / "take_01.wav"
    hidden = audio.rename(audio.with_suffix(".away"))
    page.click(".play")
    page.sees(".take .trouble", "audio file is missing")
    assert not page.all(".playing")
    hidden.rename(audio)
    page.click(".play")
    page.hear(job)
    assert not page.all(".take .trouble")
    until(lambda: page.player("ended"), "the song to end")
    audio.unlink()
    page.click(".download")
    page.sees(".take .trouble", "audio file is missing")
