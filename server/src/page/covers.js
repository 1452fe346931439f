// The pictures that were chosen as covers. They are too large for a draft, which has only a cover's `name` and `id`.

import { coverIds } from "./drafts.js";
import { token } from "./storage.js";

/** Beside those of stored drafts, as an open tab may have one that is in no other place. */
const KEPT = 8;

/** For as long as the page lives, in case the browser stores nothing. */
const held = new Map();
let database;

const outcome = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

async function shelf() {
  const onupgradeneeded = ({ target }) => target.result.createObjectStore("covers");
  database ??= outcome(Object.assign(indexedDB.open("m3", 1), { onupgradeneeded }));
  return (await database).transaction("covers", "readwrite").objectStore("covers");
}

async function store(id, file) {
  // A copy, since the file may be moved or changed.
  const picture = new Blob([await file.arrayBuffer()], { type: file.type });
  const [covers, used] = [await shelf(), coverIds()];
  const ids = await outcome(covers.getAllKeys());
  for (const old of ids.slice(0, -KEPT)) if (!used.includes(old)) covers.delete(old);
  await outcome(covers.put(picture, id));
}

export function keepCover(file) {
  const id = token();
  held.set(id, file);
  store(id, file).catch(() => {});
  return { name: file.name, id };
}

/** Undefined if the browser no longer has it. */
export const pictureOf = async ({ id }) => held.get(id) ?? shelf().then((covers) => outcome(covers.get(id))).catch(() => {});
