"""Nothing that was typed is lost."""

from selenium.webdriver import Keys

from .page import Page, card
from .server import until


def check_unsent_text_is_not_overwritten(page: Page) -> None:
    page.server.song()
    page.open()
    page.fill(caption="Mine", lyrics="my words")
    for button in [".reuse", ".reuse-all", ".continue", ".replace", "#examples button"]:
        page.click(button)
        page.answer("")
        assert page.values("caption", "lyrics") == ["Mine", "my words"] and not page.all("#source")
    page.click(".continue")
    page.answer("keep")
    page.one("#source")
    assert page.values("lyrics") == ["my words"]
    page.click(".reuse")
    page.answer("replace")
    until(lambda: page.values("lyrics") == ["[verse]\nla la"], "the song's text")
    # That text is in the library, so replacing it needs no question.
    page.click("#examples button")
    until(lambda: "Paper boats" in page.values("lyrics")[0], "the example")
    page.click("#drafts summary")
    page.click("#drafts .open")
    assert page.values("caption", "lyrics") == ["Mine", "my words"] and not page.all("#drafts")


def check_each_tab_keeps_its_draft(page: Page) -> None:
    page.open()
    first = page.browser.current_window_handle
    page.fill(caption="First", lyrics="one")
    page.open_tab()
    assert page.values("lyrics") == ["one"]
    page.fill(caption="Second", lyrics="two")
    # A tab that another opens begins with a copy of its storage, as a duplicated one does.
    known = set(page.browser.window_handles)
    page.run("open(location.href)")
    [third] = until(lambda: set(page.browser.window_handles) - known, "a third tab")
    page.browser.close()
    page.browser.switch_to.window(third)
    page.connected()
    page.fill(caption="Third", lyrics="three")
    page.browser.close()
    page.browser.switch_to.window(first)
    page.reload()
    assert page.values("caption", "lyrics") == ["First", "one"]
    page.click("#drafts summary")
    assert page.texts("#drafts .open") == ["Third · three", "Second · two"]
    page.click("#drafts .discard")
    page.answer("discard")
    until(lambda: page.texts("#drafts .open") == ["Second · two"], "one draft to go")


def check_a_reload_keeps_settings_and_the_take_being_continued(page: Page) -> None:
    job = page.server.song(takes=2)
    page.open()
    page.write_a_song(duration="0:45", takes=3, seed=12)
    page.reload()
    assert page.values("lyrics", "preset", "duration", "takes", "seed") == ["la", "draft", "0:45", "3", "12"]
    page.fill(lyrics="la la la")
    assert not page.all("#drafts"), "a reload does not set the draft aside"
    page.click(f"{card(job)} .take:nth-child(2) .continue")
    page.answer("keep")
    page.fill(extend="0.5")
    page.reload()
    page.sees("#source", "Continuing take 2")
    request = page.server.get(f"jobs/{page.make()}")["request"]
    assert (request["continue"], request["extend"]) == ({"job": job, "take": 2}, 0.5)


def check_an_earlier_release_s_draft_opens(page: Page) -> None:
    page.open()
    page.run("localStorage['m3.draft'] = JSON.stringify({caption: 'Old', lyrics: 'kept', instrumental: true})")
    page.run("localStorage['m3.draft.other'] = '{not JSON'")
    page.reload()
    assert page.values("caption", "lyrics") == ["Old", "kept"] and page.one("[name=instrumental]").is_selected()


def check_tags_and_the_outline_keep_words_whole_and_undo(page: Page) -> None:
    page.open()
    page.fill(caption="Folk", lyrics="hello there\nfriend")
    page.press(*[Keys.LEFT] * 10)
    page.click("#sections button:nth-child(4)")
    assert page.values("lyrics") == ["hello there\n[chorus]\nfriend"]
    page.one("#lyrics").send_keys(Keys.CONTROL, "z")
    assert page.values("lyrics") == ["hello there\nfriend"]
    page.click(".guide summary")
    page.click("#outline")
    page.press("Waltz")
    assert page.values("caption")[0].startswith("Folk\nGlobal Metadata\nBasic Attributes: Waltz\nGlobal Emotional")
