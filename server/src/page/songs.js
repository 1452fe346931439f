// What the page calls a job: its title, its quality, where it came from, and its files' names.

import { PRESETS } from "./defaults.js";
import { clock } from "./time.js";

/** The fields that a preset sets. */
export const RENDERING = ["step_tolerance", "steps", "shift", "uncond_interval", "hop_frames"];
const QUALITY = { draft: "draft", fast: "fast", standard: "standard quality", reference: "full quality" };
const INSTRUMENTAL = "[intro]\n[instrumental]\n[solo]\n[instrumental]\n[outro]";
const LONGEST_TITLE = 80;

export const isOpen = (job) => job.status === "queued" || job.status === "running";
export const isInstrumental = (request) => Boolean(request.instrumental) || request.lyrics === INSTRUMENTAL;
export const hasWords = (lyrics) => /[\p{L}\p{N}]/u.test(lyrics.replace(/\[[^\]\n]*\]/g, ""));

/** The title that it was given, or else the first thing that its caption says. */
export function titleOf({ title, caption }) {
  if (title?.trim()) return title.trim();
  const heading = /^(Global Metadata|Vocal Details|Arrangement)\s*:?$|^Basic Attributes\s*:/i;
  const lines = caption.split("\n").map((line) => line.replace(/^[#\s]+|\*\*/g, "").trim().replace(heading, "").trim());
  const line = lines.find((line) => line && !line.endsWith(":")) ?? "";
  // A full stop after an initial, a short name or a common abbreviation ends no sentence.
  const sentences = line.split(/(?<!(?:^|[^\p{L}])(?:\p{Lu}\p{Ll}{0,2}|\p{L}|[Ff]eat|ft|vs|[Pp]rod|Prof|approx|ca))\. +|。/u);
  const first = sentences.find((sentence) => sentence && !/^(bpm|key) is /i.test(sentence)) ?? line;
  const letters = [...first.replace(/(?<!\.\p{L}|\.)\.$/u, "")];
  const short = letters.length > LONGEST_TITLE ? `${letters.slice(0, LONGEST_TITLE).join("").trim()}…` : letters.join("");
  return short.replace(/^\p{Ll}/u, (letter) => letter.toUpperCase()) || "Untitled";
}

/** The kind of edit that a job is, with the job and take that it began from, if any. */
export function sourceOf(request) {
  const kind = ["replay", "continue", "replace"].find((name) => request[name]);
  return kind && { kind, job: request[kind].job, take: request[kind].take ?? 1 };
}

export function describeEdit({ replay, replace, from, to }) {
  if (replay) return "Re-rendered from";
  if (replace) return `${clock(from, 1)} to ${clock(to, 1)} replaced in`;
  return from === null || from === undefined ? "Continued from" : `Continued at ${clock(from, 1)} from`;
}

/** The values of `RENDERING` that a request comes to. */
export const renderingOf = (request) =>
  Object.fromEntries(RENDERING.map((name) => [name, request[name] ?? PRESETS[request.preset ?? "standard"][name]]));

export const presetWith = (settings) =>
  Object.keys(PRESETS).find((preset) => RENDERING.every((name) => PRESETS[preset][name] === settings[name]));

/** By what is rendered, whichever preset was ticked. Empty for an edit that leaves it to its recipe. */
export function qualityOf(request) {
  if (!request.preset && sourceOf(request)) return request.steps ? `custom, ${request.steps} steps` : "";
  const rendering = renderingOf(request);
  return QUALITY[presetWith(rendering)] ?? `custom, ${rendering.steps} step${rendering.steps === 1 ? "" : "s"}`;
}

/** The steps of a request, unless it is an edit that leaves them to its recipe. */
export const stepsOf = (request) => (request.preset || !sourceOf(request) ? renderingOf(request) : request).steps;
export const isDraft = (steps) => Boolean(steps) && steps <= PRESETS.draft.steps;

/** How an edit differs from the job that it came from, beside its notes. */
export function changesFrom(parent, request) {
  const differs = (name) => request[name] != null && String(request[name]) !== String(parent[name] ?? "");
  const [before, after] = [parent, request].map(qualityOf);
  const names = { caption: "new caption", lyrics: "new words", lora: "other adapters", variant: "another variant", format: "another format" };
  const changes = Object.keys(names).filter(differs).map((name) => names[name]);
  return before && after && before !== after ? [...changes, `${after} in place of ${before}`] : changes;
}

/** No two takes have the same, as it ends with the random part of the job's id. */
export function fileStem({ id, request }, number) {
  const words = (text) => text.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
  const title = [...words(titleOf(request)).slice(0, 6).join("-")].slice(0, 48).join("") || "song";
  return [title, `take${number}`, words(qualityOf(request))[0], id.slice(-6)].filter(Boolean).join("-");
}
