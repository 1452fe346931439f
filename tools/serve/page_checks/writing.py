"""Nothing that was typed is lost."""

import json

from selenium.webdriver import Keys

from .editing import COVER
from .page import Page, card
from .server import until


def check_unsent_text_is_not_overwritten(page: Page) -> None:
    page.server.song()
    page.open()
    page.fill(caption="Mine", lyrics="my words")
    for button in [".reuse", ".reuse-all", "#examples button"]:
        page.click(button)
        page.answer("")
        assert page.values("caption", "lyrics") == ["Mine", "my words"]
    page.click(".reuse")
    page.answer("replace")
    until(lambda: page.values("lyrics") == ["[verse]\nla la"], "the song's text")
    # That text is in the library, so replacing it needs no question.
    page.click("#examples button")
    until(lambda: "Paper boats" in page.values("lyrics")[0], "the example")
    page.click("#drafts summary")
    page.click("#drafts .open")
    until(lambda: page.values("caption", "lyrics") == ["Mine", "my words"], "the draft")
    assert not page.all("#drafts")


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
    page.fill(extend="0.5")
    page.reload()
    page.sees("#source", "Continuing take 2")
    request = page.server.get(f"jobs/{page.make()}")["request"]
    assert (request["continue"], request["extend"]) == ({"job": job, "take": 2}, 0.5)
    assert page.values("lyrics", "duration", "seed") == ["la la la", "0:45", "12"]


def check_an_earlier_release_s_draft_opens(page: Page) -> None:
    page.open()
    page.run("localStorage['m3.draft'] = JSON.stringify({caption: 'Old', lyrics: 'kept', instrumental: true})")
    page.run("localStorage['m3.draft.other'] = '{not JSON'")
    page.reload()
    assert page.values("caption", "lyrics") == ["Old", "kept"] and page.one("[name=instrumental]").is_selected()

    job = page.server.song()
    source = {"kind": "continue", "job": job, "take": 1, "name": "take 1", "seconds": 2, "sound": {}, "hasWords": True}
    values = {"caption": "Folk", "lyrics": "more", "from": "0:01", "seed": "", "duration": "0:02"}
    edit = {"values": values, "safe": {"caption": "Folk"}, "source": source | {"before": {"seed": "5"}}}
    page.run("sessionStorage['m3.draft'] = JSON.stringify(arguments[0])", edit)
    page.reload()
    page.sees("#source", "Continuing take 1")
    page.click("#source .leave")
    assert page.values("lyrics", "seed") == ["more", "5"]


def check_a_draft_has_its_cover_in_every_tab(page: Page) -> None:
    # A picture may have anything after its end. This is more than a tab's own storage holds.
    cover = page.server.folder / "large.png"
    cover.write_bytes(COVER.read_bytes() + bytes(6_000_000))
    page.open()
    first = page.browser.current_window_handle
    page.click("#file summary")
    page.one("#song [type=file]").send_keys(str(cover))
    page.write_a_song()
    second = page.open_tab()
    page.browser.switch_to.window(first)
    page.browser.close()
    page.browser.switch_to.window(second)
    page.sees("#file summary", "large.png")
    assert page.server.send("GET", f"jobs/{page.make()}/cover") == cover.read_bytes()


def check_the_text_of_a_deleted_song_is_not_overwritten(page: Page) -> None:
    other = page.server.song()
    page.open()
    for for_good in [False, True]:
        page.write_a_song(lyrics=f"only here {for_good}")
        job = page.make()
        if for_good:
            page.server.send("DELETE", f"jobs/{job}")
        else:
            page.click(f"{card(job)} .delete")
        page.gone(card(job))
        page.reload()
        page.click(f"{card(other)} .reuse")
        page.answer("")
        assert page.values("lyrics") == [f"only here {for_good}"]

    page.run("localStorage['m3.draft'] = JSON.stringify({caption: 'Old', lyrics: 'kept'})")
    page.reload()
    page.click("#drafts summary")
    page.click("#drafts li:last-child .open")
    page.sees("#drafts", "only here True")


def check_an_edit_leaves_the_draft_alone_and_keeps_its_own_text(page: Page) -> None:
    page.server.song()
    page.open()
    page.write_a_song(caption="Mine", lyrics="my words", seed=3)
    page.click(".continue")
    page.one("#source")
    assert page.values("lyrics", "seed") == ["[verse]\nla la", ""] and not page.all("#drafts")
    page.click("#source .mine")
    until(lambda: page.values("caption", "lyrics") == ["Mine", "my words"], "the draft's text")
    page.fill(lyrics="the edit's words")
    page.click("#source .leave")
    assert page.values("lyrics", "seed") == ["my words", "3"]
    page.click("#drafts summary")
    page.click("#drafts .open")
    page.sees("#source", "Continuing")
    assert page.values("lyrics") == ["the edit's words"] and page.texts("#drafts .open") == ["Mine · my words"]


def check_tags_keep_words_whole_and_undo(page: Page) -> None:
    page.open()
    page.fill(caption="Folk", lyrics="hello there\nfriend")
    page.press(*[Keys.LEFT] * 10)
    page.click("#sections button:nth-child(4)")
    assert page.values("lyrics") == ["hello there\n[chorus]\nfriend"]
    page.one("#lyrics").send_keys(Keys.CONTROL, "z")
    assert page.values("lyrics") == ["hello there\nfriend"]


def check_a_caption_is_written_from_fields(page: Page) -> None:
    page.open()
    page.write_a_song()
    page.click("#describe summary")
    page.click("#compose")
    page.sees("#problem", "Name a genre")
    page.fill(genre="indie folk", bpm=84, key="H sharp", vocal="female, warm")
    page.click("#compose")
    page.sees_error_by("#problem", "#song [name=key]")
    page.fill(key="Bbm")
    page.click("#compose")
    page.answer("replace")
    until(lambda: "bpm is 84" in page.values("caption")[0], "the caption")
    # What the fields wrote, they may write over.
    page.fill(bpm=90, mood="wistful", instruments="guitar")
    page.click("#compose")
    until(lambda: "bpm is 90" in page.values("caption")[0], "the caption to change")
    page.look("caption")
    page.reload()
    fields = {"genre": "indie folk", "bpm": 90, "key": "Bbm", "vocal": "female, warm", "mood": "wistful"}
    caption = json.loads(page.server.send("POST", "caption", fields | {"instruments": "guitar"}))["caption"]
    assert page.server.recipe(page.make())["caption"] == caption and page.values("genre") == ["indie folk"]
