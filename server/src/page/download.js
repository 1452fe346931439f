// Saving files, so that a failure shows on the page.

import { send } from "./api.js";
import { make } from "./dom.js";

/** Throws what is wrong with a take's file, if anything is. */
export async function probe(path) {
  (await send("GET", path)).body.cancel();
}

function save(href, download) {
  make("a", { href, download }).click();
}

/** `tried` is a cheaper address that fails whenever the link's does. */
export async function saveLink(link, tried = link.href) {
  await probe(tried);
  save(link.href, link.download);
}

export function saveBlob(blob, name) {
  const url = URL.createObjectURL(blob);
  save(url, name);
  // Nothing says when the browser has read it.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
