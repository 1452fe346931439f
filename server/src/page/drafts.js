// Keeps what is in the form. Each tab has its own draft, and the browser a copy that outlives the tab.
//
// A draft has the form's `values`, the `source` take of an edit, and `safe`: text that also exists elsewhere.

import { ofBrowser, ofTab } from "./storage.js";

/** Earlier releases kept one draft under this very key, as bare values. */
const PREFIX = "m3.draft";
const HANDOVER = "m3.handover";
export const TEXT = ["title", "caption", "lyrics"];

const token = () => Math.random().toString(36).slice(2);
const read = (key) => {
  const stored = ofBrowser.get(key);
  const draft = stored?.values ? stored : { values: stored };
  return typeof draft.values?.caption === "string" ? { safe: {}, time: 0, ...draft, key } : null;
};
const all = () =>
  ofBrowser.keys().filter((key) => key.startsWith(PREFIX)).map(read).filter(Boolean).sort((a, b) => b.time - a.time);
const textOf = ({ values }) => JSON.stringify(TEXT.map((name) => values[name] ?? ""));

/** The names of the text fields that hold something which would be lost. */
export const unsent = ({ values, safe }) => TEXT.filter((name) => values[name]?.trim() && values[name] !== safe[name]);

/**
 * Where this tab's copy is, and the mark of its last write. They are handed on only as the page goes, so that a reload
 * keeps its copy, and a duplicate of a tab that is still open begins another.
 */
let { key, mark } = ofTab.get(HANDOVER) ?? {};
ofTab.remove(HANDOVER);
addEventListener("pagehide", () => ofTab.set(HANDOVER, { key, mark }));
addEventListener("pageshow", () => ofTab.remove(HANDOVER));

/** This tab's draft, or for a new tab the one that was last worked on. */
export const load = () => (ofTab.get(PREFIX)?.values ? ofTab.get(PREFIX) : all()[0]);

/** Returns whether the draft will outlive the tab. */
export function save(draft) {
  // A copy that has changed since this tab wrote it is another's now.
  if (!key || read(key)?.mark !== mark) key = `${PREFIX}.${token()}`;
  mark = token();
  const stored = { ...draft, key, mark, time: Date.now() };
  for (const other of all()) if (other.key !== key && !unsent(other).length) ofBrowser.remove(other.key);
  ofTab.set(PREFIX, stored);
  return ofBrowser.set(key, stored);
}

/** Leaves the stored copy as it is from now on. */
export function setAside() {
  key = undefined;
}

/** The drafts with unsent text, the newest first, each text once, and not that of `current`. */
export function others(current) {
  const seen = new Set([textOf(current)]);
  return all().filter((draft) => unsent(draft).length && !seen.has(textOf(draft)) && seen.add(textOf(draft)));
}

/** Removes the copies that have this draft's text. */
export function discard(draft) {
  for (const other of all()) if (textOf(other) === textOf(draft)) ofBrowser.remove(other.key);
}
