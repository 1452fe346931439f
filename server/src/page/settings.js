// A job's settings, as values for the form.

import { ask } from "./api.js";
import { PRESETS, TOLERANCES } from "./defaults.js";
import { RENDERING, isInstrumental, presetWith, renderingOf, sourceOf } from "./songs.js";
import { clock } from "./time.js";

/** The server holds some numbers in 32 bits, which show as 1.7000000476837158. */
const tidy = (number) => (typeof number === "number" ? Number(number.toPrecision(7)) : "");
export const SAMPLING = Object.fromEntries(
  ["ar_guidance", "top_k", "guidance"].map((name) => [name, tidy(PRESETS.standard[name])]));
const time = (seconds) => (seconds ? clock(seconds, 2) : "");

export const recipeOf = (job, number) => ask("GET", `v1/jobs/${job.id}/takes/${number}/recipe`);

export function textOf(request) {
  const instrumental = isInstrumental(request);
  const { title, caption, lyrics, literal_lyrics } = request;
  return { title: title ?? "", caption, instrumental, literal_lyrics, ...(!instrumental && { lyrics }) };
}

function adaptersOf(request, recipe) {
  const name = (path) =>
    path.split(/[/\\]/).findLast((part) => part && part !== "adapter_model.safetensors").replace(/\.safetensors$/, "");
  const recorded = (recipe?.adapters ?? []).map((it) => `${name(it.path)}:${it.lm_strength}:${it.dit_strength}`);
  return request.lora ?? recorded;
}

/** What decides how a take sounds. An edit's request leaves out what it inherits, so the recipe comes first. */
export function soundOf(request, recipe) {
  const settings = recipe ? { step_tolerance: 0, ...recipe.settings } : { ...request, ...renderingOf(request) };
  // A recipe has the tolerance that its variant was given.
  if (request.step_tolerance == null && TOLERANCES.includes(settings.step_tolerance)) settings.step_tolerance = null;
  const preset = presetWith(settings) ?? request.preset ?? "standard";
  const usual = { ...SAMPLING, ...renderingOf({ preset }) };
  const unusual = (name) => [name, tidy(settings[name]) === tidy(usual[name]) ? "" : tidy(settings[name])];
  return {
    ...Object.fromEntries([...RENDERING, ...Object.keys(SAMPLING)].map(unusual)),
    preset,
    variant: request.variant,
    lora: adaptersOf(request, recipe),
    precision: request.precision === "exact" ? "exact" : "",
    dit_arithmetic: request.dit_arithmetic ?? "",
    kv_type: request.kv_type ?? "",
    noise_seed: request.noise_seed ?? "",
  };
}

/** How a take's file is made, and its tags. */
export function fileOf({ id, request }, recipe) {
  return {
    lrc: Boolean(request.lrc),
    format: request.format ?? "wav",
    sample_format: request.sample_format ?? (recipe?.sample_format === "s16" ? "" : recipe?.sample_format ?? ""),
    sample_rate: request.sample_rate ?? recipe?.sample_rate ?? "",
    loudness: tidy(request.loudness ?? recipe?.loudness_lufs),
    true_peak: tidy(request.true_peak ?? recipe?.true_peak_db),
    normalize: tidy(request.normalize ?? recipe?.normalize_db),
    artist: request.artist ?? "",
    album: request.album ?? "",
    cover: request.cover ? { name: "The song's cover", job: id } : null,
  };
}

/** All that the form needs to make the song again, unless it is an edit. */
export function everythingOf(job, recipe) {
  const { request, takes } = job;
  const kind = sourceOf(request)?.kind;
  // A continuation's recipe has lengths that were worked out for the part that it added.
  const lengths = recipe && kind !== "continue" ? recipe.settings : request;
  return {
    ...textOf(request),
    ...soundOf(request, recipe),
    ...fileOf(job, recipe),
    duration: time(lengths.duration),
    min_duration: time(lengths.min_duration),
    takes: takes.length,
    seed: request.seed,
    prefix_frames: (!kind && request.prefix_frames) || "",
  };
}
