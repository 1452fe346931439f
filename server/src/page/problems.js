// Errors: in the page's words, and gone once they stop being true.

import { write } from "./dom.js";

/** The API's fields, by the labels that they have here. */
const LABELS = {
  duration: "Length", min_duration: "At least", ar_guidance: "Text guidance", top_k: "Top k", hop_frames: "Hop",
  uncond_interval: "Guide every", noise_seed: "Noise seed", prefix_frames: "Shared frames", true_peak: "Ceiling",
  sample_format: "Samples", sample_rate: "Sample rate", normalize: "Peak", lrc: "Sync the lyrics", extend: "Add",
  literal_lyrics: "Sing the lyrics exactly as typed", kv_type: "Cache", dit_arithmetic: "Rendering arithmetic",
  step_tolerance: "Step tolerance",
};
const WORDS = { lora: "the adapter", job: "song", jobs: "songs", replay: "Re-render" };
const REWORDED = [
  [/^there is no such job/, "This song is no longer on the server."],
  [/^cannot read the audio/, "This take's audio file is missing from the server. Re-render makes it again."],
  [/^that take has no recipe/, "This take's recipe is missing from the server."],
  [/^that take has no synced/, "This take's synced lyrics are missing from the server."],
  [/^the queue is full/, "Too many songs are waiting. Try again when one has begun."],
  [/^the body may have at most/, "That is too much to send. Shorten the text, or choose a smaller cover."],
  [/^the body (took too long|was cut off)/, "The connection broke off while that was being sent. Try again."],
  [/^the song has no words to sync/, "These lyrics have no words to sync. Untick “Sync the lyrics”."],
  [/^there is no adapter `(.*?)`.*/, "The adapter “$1” is no longer on the server."],
  [/^cannot use lora (?:.*?[/\\])?([^/\\]*?)(?:\.safetensors)?: .*/s, "The adapter “$1” is damaged, or is not for this model."],
  [/^sample_rate must be one of \[(.*?)\]/, "This kind of file takes only these sample rates: $1 Hz."],
  [/^this kind of file cannot hold/, "This kind of file cannot hold such samples. Choose WAV, or set Samples to Default."],
  [/^m3 panicked/, "m3 has run into a bug. The server's log says more."],
];

/** One of the server's messages, with the page's names for things. What it quotes stays as it is. */
export function plainly(message) {
  for (const [pattern, words] of REWORDED) {
    const found = message.match(pattern);
    if (found) return words.replace("$1", () => found[1]);
  }
  const named = (word) =>
    Object.hasOwn(LABELS, word) ? `“${LABELS[word]}”` : Object.hasOwn(WORDS, word) ? WORDS[word] : word;
  const text = message.replace(/ \(os error \d+\)/g, "")
    .replace(/`([^`]*)`|"[^"]*"|[\w-]+/g, (word, quoted) => (quoted === undefined ? named(word) : `“${quoted}”`));
  return text.replace(/^\p{Ll}/u, (first) => first.toUpperCase()).replace(/(?<![.!?…])$/, ".");
}

const CAUSES = { 0: "connection", 502: "connection", 504: "connection", 429: "line", 503: "line" };

/** Shows an error in an element, or with none clears it. */
export function complain(element, error) {
  write(element, error ? plainly(error.message) : "");
  element.dataset.cause = CAUSES[error?.status] ?? "";
  element.dataset.since = Date.now();
}

/** Clears the errors that came of a lost "connection", or of a "line" that stood still, if they are `ms` old. */
export function forgive(cause, ms = 0) {
  for (const element of document.querySelectorAll(`[data-cause=${cause}]`)) {
    if (Date.now() - element.dataset.since >= ms) complain(element);
  }
}

/** Does something, with its outcome in place of the last one's in `element`. */
export async function attempt(element, action) {
  const wasFailing = Boolean(element.textContent);
  complain(element);
  try {
    await action();
  } catch (error) {
    complain(element, error);
    if (!wasFailing) element.scrollIntoView({ block: "nearest" });
  }
}
