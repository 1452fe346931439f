// Deleting a song moves it to the trash, where it stays whole until it is deleted for good.

import { ask, send } from "./api.js";
import { choose, emit, find, write } from "./dom.js";
import { attempt } from "./problems.js";
import { titleOf } from "./songs.js";

const OFFER_MS = 15_000;
const offer = find("#undo");
let timer;

const move = async ({ id }, trashed) => emit("job", await ask("PATCH", `v1/jobs/${id}`, { trashed }));

export async function bringBack(job) {
  await move(job, false);
  offer.hidden = true;
}

export async function trash(job) {
  await move(job, true);
  offer.hidden = false;
  write(offer.querySelector("span"), `“${titleOf(job.request)}” is in the trash.`);
  offer.querySelector("button").onclick = () => attempt(find("#library-problem"), () => bringBack(job));
  clearTimeout(timer);
  timer = setTimeout(() => (offer.hidden = true), OFFER_MS);
}

async function remove(job) {
  await send("DELETE", `v1/jobs/${job.id}`).catch((error) => error.status === 404 || Promise.reject(error));
  offer.hidden = true;
  emit("deleted", job);
}

export async function destroy(job) {
  const question = `Delete “${titleOf(job.request)}” for good, with all its takes?`;
  if (await choose(question, { delete: "Delete it" })) await remove(job);
}

find("#empty-trash").onclick = () => attempt(find("#library-problem"), async () => {
  if (!(await choose("Delete all the songs in the trash for good?", { delete: "Delete them" }))) return;
  for (let jobs; (jobs = (await ask("GET", "v1/jobs?trashed=true")).data).length; ) {
    for (const job of jobs) await remove(job);
  }
});
