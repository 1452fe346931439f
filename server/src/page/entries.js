// The library's entries: one for each song, with its versions in it. The newest comes first, of both.

import { find, make } from "./dom.js";

const list = find("#jobs");
const entries = new Map();

/** Moves only what is out of place, as a move drops the focus and the scroll position of the lyrics. */
function order(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index] ?? null));
}

/** Lays out all the cards, whether they are hidden or not. */
export function layOut(cards) {
  const focused = document.activeElement;
  const songs = Map.groupBy(cards.toSorted((a, b) => (a.job.id < b.job.id ? 1 : -1)), (card) => card.job.song);
  const newest = (song) => songs.get(song).find((card) => !card.element.hidden)?.job.id ?? "";
  for (const song of entries.keys()) if (!songs.has(song)) entries.delete(song);
  for (const [song, versions] of songs) {
    if (!entries.has(song)) entries.set(song, make("li", { className: "entry" }));
    order(entries.get(song), versions.map((card) => card.element));
    entries.get(song).hidden = !newest(song);
    const kept = versions.filter((card) => !card.job.trashed).reverse();
    versions.forEach((card) => card.showVersion(kept.indexOf(card) + 1, card.job.trashed ? 0 : kept.length));
  }
  order(list, [...songs.keys()].sort((a, b) => newest(b).localeCompare(newest(a))).map((song) => entries.get(song)));
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
}
