"""Titles, favourites, search, where songs came from, the trash, and trying again."""

import shutil
from pathlib import Path

from selenium.webdriver import Keys

from .editing import probe
from .page import Page, card
from .server import until


def check_titles_and_lengths_are_right(page: Page) -> None:
    titles = {
        "Dr. Dre style": "Dr. Dre style",
        "slow R.E.M. ballad feat. a choir. Warm.": "Slow R.E.M. ballad feat. a choir",
        "Global Metadata\nBasic Attributes: bpm is 84. key is G, and scale is major. Indie Folk.": "Indie Folk",
    }
    for caption in titles:
        page.server.submit(caption=caption, duration=0.2)
    job = page.server.song(duration=10, steps=1)
    assert 9.9 < page.server.get(f"jobs/{job}")["takes"][0]["seconds"] < 10, "this shows as 0:09 if it is cut off"
    page.open()
    assert page.texts(".job h3")[:0:-1] == list(titles.values())
    assert page.texts(f"{card(job)} .time") == ["0:00 / 0:10"]


def check_rename_favourite_search_and_origin(page: Page) -> None:
    rain = page.server.submit(lyrics="Rain on the roof", takes=2, duration=0.2)
    for _ in range(20):
        filler = page.server.submit(duration=0.04, steps=1)
    page.server.wait(rain)
    page.server.wait(filler)
    child = page.server.edit(replay={"job": rain, "take": 2})
    page.open()
    page.one(card(rain))
    assert len(page.all(".entry")) == 20 and len(page.all(".job")) == 21, (
        "a version from an older page is with its song"
    )
    page.click(f"{card(child)} .origin button")
    page.one(f"{card(rain)} .take:nth-child(2):focus")

    page.click(f"{card(rain)} .rename")
    page.press("Été", Keys.ENTER)
    page.sees(f"{card(child)} .origin", "Re-rendered from take 2 of “Été”")
    page.click(f"{card(rain)} .take:nth-child(2) .favourite")
    page.one(".favourite[aria-pressed=true]")
    assert [take["favourite"] for take in page.server.get(f"jobs/{rain}")["takes"]] == [False, True]

    page.reload()
    page.click("#favourites")
    until(lambda: page.texts(".job h3") == ["Été"], "only the favourite")
    page.click("#favourites")
    page.one("#search").send_keys("ROOF rain")
    until(lambda: page.texts(".job h3") == ["Slow folk", "Été"], "the songs with those words")
    page.click(f"{card(rain)} .delete")
    page.sees(f"{card(child)} .origin", "take 2 of a deleted song")
    page.one("#search").send_keys(" snow")
    page.sees("#empty", "No song matches")


def check_a_failed_song_is_tried_again(page: Page) -> None:
    adapter = page.server.write_adapter("warm")
    busy = page.server.occupy()
    job = page.server.submit(lora=["warm"], title="Warm")
    adapter.write_text("cut short")
    page.server.cancel(busy)
    page.open()
    assert page.sees(f"{card(job)} .failure", "warm") == "The adapter “warm” is damaged, or is not for this model."
    page.server.write_adapter("warm")
    page.click(f"{card(job)} .retry")
    again = page.new_job(2)
    page.hear(again)
    assert page.texts(f"{card(again)} h3") == ["Warm"]


def check_a_search_finds_accents_phrases_and_new_songs(page: Page) -> None:
    page.server.song(title="Café", lyrics="rain on\nthe roof", duration=0.2)
    page.server.song(title="Other", lyrics="on the rain roof", duration=0.2)
    page.open()
    for query, titles in [("cafe", ["Café"]), ("on the roof", ["Other", "Café"]), ('"on the roof"', ["Café"])]:
        page.one("#search").clear()
        page.one("#search").send_keys(query)
        until(lambda titles=titles: page.texts(".job h3") == titles, query)  # type: ignore[misc]
    page.server.song(title="Not this", duration=0.2)
    page.server.song(title="On the Róof", duration=0.2)
    until(lambda: page.texts(".job h3") == ["On the Róof", "Café"], "the new song")


def check_a_deleted_song_can_be_brought_back(page: Page) -> None:
    first, second, third = [page.server.song(title=title, duration=1) for title in ["One", "Two", "Three"]]
    page.open()
    page.click(f"{card(first)} .delete")
    page.sees("#undo", "“One” is in the trash")
    page.gone(card(first))
    page.click("#undo button")
    page.one(card(first))
    for job in [first, second, third]:
        page.click(f"{card(job)} .delete")
        page.gone(card(job))
    page.look("deleted")

    page.server.restart()
    page.reload()
    page.click("#trash")
    page.one(f"{card(first)} .restore")
    page.look("trash")
    page.click(f"{card(first)} .restore")
    page.gone(card(first))
    page.click(f"{card(second)} .destroy")
    page.answer("delete")
    page.gone(card(second))
    page.click("#empty-trash")
    page.answer("delete")
    page.sees("#empty", "The trash is empty")
    page.click("#trash")
    page.click(f"{card(first)} .play")
    page.hear(first)
    until(lambda: [it.name for it in page.server.songs.glob("0*")] == [first], "the others' folders to go")


def check_a_renamed_song_downloads_with_its_new_title(page: Page) -> None:
    page.server.song(title="Old", artist="Zoë", format="m4a")
    page.open()
    page.click(".rename")
    page.press("Été", Keys.ENTER)
    page.sees(".job h3", "Été")
    _, tags = probe(page.download(".download"))
    assert (tags["title"], tags["artist"]) == ("Été", "Zoë")


def check_libraries_of_earlier_releases_open(page: Page) -> None:
    for number, versions in [(1, 2), (2, 1)]:
        page.server.stop()
        shutil.rmtree(page.server.songs)
        shutil.copytree(Path(__file__).parents[3] / f"tests/serve/songs-format-{number}", page.server.songs)
        page.server.start()
        page.open() if number == 1 else page.reload()
        page.click(f"{card('01900000000000000001')} .play")
        page.hear("01900000000000000001")
        assert (len(page.all(".entry")), len(page.all(".job"))) == (1, versions)
    until(lambda: page.run("return document.querySelector('.cover').naturalWidth"), "the cover")
