"""Titles, favourites, search, where songs came from, and trying again."""

from selenium.webdriver import Keys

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
    child = page.server.song(caption=None, lyrics=None, seed=None, duration=None, replay={"job": rain, "take": 2})
    page.open()
    assert len(page.all(".job")) == 20 and not page.all(card(rain))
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
    page.answer("delete")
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
