// Saving files, so that a failure shows on the page.

import { send, unreachable } from "./api.js";
import { make } from "./dom.js";

/** Throws what is wrong with a take's file, if anything is. */
export async function probe(path) {
  (await send("GET", path)).body.cancel();
}

function save(href, download) {
  make("a", { href, download }).click();
}

export async function saveAudio(link) {
  await probe(link.href);
  save(link.href, link.download);
}

/** Over plain http, Chromium blocks a link's download unless it knows the kind of file. It does not know LRC. */
export async function saveText(link) {
  const bytes = await (await send("GET", link.href)).arrayBuffer().catch(unreachable);
  saveBlob(new Blob([bytes], { type: "application/octet-stream" }), link.download);
}

export function saveBlob(blob, name) {
  const url = URL.createObjectURL(blob);
  save(url, name);
  // Nothing says when the browser has read it.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
