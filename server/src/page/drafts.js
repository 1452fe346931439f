// Keeps what is in the form. Each tab has its own draft, and the browser a copy that outlives the tab.
//
// A draft has the form's `values`, and in `safe` each field's `text` that can be had again, with any `job` that has it.
// During an edit those are the edit's: it has a `source` (see edits.js), and the user's own draft is `parked` in it.

import { ofBrowser, ofTab, token } from "./storage.js";

const FORMAT = 2;
/** The first format had one draft under this very key, as bare values. */
const PREFIX = "m3.draft";
const HANDOVER = "m3.handover";
export const TEXT = ["title", "caption", "lyrics"];

/** A stored draft in today's format, or null if it is none. */
function migrated(stored) {
  const draft = stored?.values ? stored : { values: stored };
  if (typeof draft.values?.caption !== "string") return null;
  if (draft.format) return draft;
  // It did not say which song had its text, and an edit kept only the values that it displaced.
  const safe = Object.fromEntries(Object.entries(draft.safe ?? {}).map(([name, text]) => [name, { text, job: "unknown" }]));
  const parked = draft.source && { values: { ...draft.values, ...draft.source.before }, safe: { ...safe } };
  return { time: 0, ...draft, safe, parked };
}

function read(key) {
  const draft = migrated(ofBrowser.get(key));
  return draft && { ...draft, key };
}

const all = () =>
  ofBrowser.keys().filter((key) => key.startsWith(PREFIX)).map(read).filter(Boolean).sort((a, b) => b.time - a.time);
const layers = (draft) => [draft, draft.parked].filter(Boolean);
const textOf = (draft) => JSON.stringify(layers(draft).map(({ values }) => TEXT.map((name) => values[name] ?? "")));
const stamped = (draft) => ({ ...draft, format: FORMAT, mark: token(), time: Date.now() });

/** The names of the text fields that hold something which would be lost. */
export const unsent = ({ values, safe }) => TEXT.filter((name) => values[name]?.trim() && values[name] !== safe[name]?.text);
/** The draft, or the one that is parked in it, if it has such text. */
export const unsentLayer = (draft) => layers(draft).find((layer) => unsent(layer).length);
export const coverIds = () => all().flatMap(layers).map(({ values }) => values.cover?.id);

/**
 * Where this tab's copy is, and the mark of its last write. They are handed on only as the page goes, so that a reload
 * keeps its copy, and a duplicate of a tab that is still open begins another.
 */
let { key, mark } = ofTab.get(HANDOVER) ?? {};
ofTab.remove(HANDOVER);
addEventListener("pagehide", () => ofTab.set(HANDOVER, { key, mark }));
addEventListener("pageshow", () => ofTab.remove(HANDOVER));

/** This tab's draft, or for a new tab the one that was last worked on. */
export const load = () => migrated(ofTab.get(PREFIX)) ?? all()[0];

/** Returns whether the draft will outlive the tab. */
export function save(draft) {
  // A copy that has changed since this tab wrote it is another's now.
  if (!key || read(key)?.mark !== mark) key = `${PREFIX}.${token()}`;
  const stored = stamped(draft);
  mark = stored.mark;
  for (const other of all()) if (other.key !== key && !unsentLayer(other)) ofBrowser.remove(other.key);
  ofTab.set(PREFIX, stored);
  return ofBrowser.set(key, stored);
}

/** Stores a draft that is leaving the form, if it has unsent text. */
export function setAside(draft) {
  if (unsentLayer(draft)) ofBrowser.set(`${PREFIX}.${token()}`, stamped(draft));
}

/** The drafts with unsent text, the newest first, each text once, and not that of `current`. */
export function others(current) {
  const seen = new Set(layers(current).map(textOf));
  return all().filter((draft) => unsentLayer(draft) && !seen.has(textOf(draft)) && seen.add(textOf(draft)));
}

/** Removes the copies that have this draft's text. */
export function discard(draft) {
  for (const other of all()) if (textOf(other) === textOf(draft)) ofBrowser.remove(other.key);
}
