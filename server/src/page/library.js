// The list of jobs, and searching it. A card that a search leaves out is only hidden, so its song plays on.

import { ask } from "./api.js";
import { Card } from "./card.js";
import { emit, find, on, write } from "./dom.js";
import { layOut } from "./entries.js";
import { playInTurn, playNext } from "./player.js";
import { attempt, forgive } from "./problems.js";

const [PAGE, LARGEST_PAGE] = [20, 1000];
const RETRY_MS = 3000;
/** So that an address stays short. */
const SONGS_A_REQUEST = 50;
const [older, search, favourites, trash, problem] =
  ["#older", "#search", "#favourites", "#trash", "#library-problem"].map(find);

const cards = new Map();
const deleted = new Set();
/** The jobs that are shown whatever the search, as a link led to them. */
const revealed = new Set();
/** The songs whose versions have been asked for, and whether they have come. */
const completed = new Map();
/**
 * What the list shows: from the id `floor` on, the jobs that the server `found` for the words `q`, with a favourite if
 * `isPicky`, and in the trash or not as `trashed` says.
 */
let view = { q: "", isPicky: false, trashed: false, floor: "", found: new Set() };
/** Counts the readings of the list, so that a late answer to an old search is dropped. */
let readings = 0;
let isLoaded = false;
let searchTimer;

const isInView = ({ id, takes, trashed }) => id >= view.floor && trashed === view.trashed &&
  (!view.isPicky || takes.some((take) => take.favourite)) && (!view.q || view.found.has(id));

/** The job that a card came from, or null if that is gone, or undefined if it is not known yet. */
function parentOf({ job, source }) {
  const parent = cards.get(source.job)?.job;
  if (parent) return parent.trashed ? null : parent;
  return deleted.has(source.job) || completed.get(job.song) ? null : undefined;
}

function arrange() {
  const all = [...cards.values()];
  const isSearch = Boolean(view.q) || view.isPicky;
  const isWanted = ({ job }) => isInView(job) || (revealed.has(job.id) && !job.trashed);
  // A search shows the versions that match, and the plain list all of each song's.
  const songs = new Set(isSearch || view.trashed ? [] : all.filter(isWanted).map((card) => card.job.song));
  for (const card of all) {
    card.element.hidden = !isWanted(card) && (card.job.trashed || !songs.has(card.job.song));
    if (card.source) card.showOrigin(parentOf(card));
  }
  layOut(all);
  const isEmpty = all.every((card) => card.element.hidden);
  const nothing = view.trashed ? "The trash is empty." : "Your songs will appear here, and start to play while they are still being made.";
  find("#empty").hidden = !isLoaded || !isEmpty;
  write(find("#empty"), isSearch ? "No song matches." : nothing);
  find("#empty-trash").hidden = !view.trashed || isSearch || isEmpty;
  older.hidden = !view.floor;
}

function put(job) {
  if (deleted.has(job.id)) return;
  if (!cards.has(job.id)) cards.set(job.id, new Card(job));
  const card = cards.get(job.id);
  if (job.revision <= card.revision) return;
  if (card.job.status === "queued" && job.status !== "queued") forgive("line");
  card.update(job);
}

async function fetchJob(id) {
  try {
    put(await ask("GET", `v1/jobs/${id}`));
  } catch (error) {
    if (error.status !== 404) throw error;
    remove({ id });
  }
}

/** Gets the earlier versions of the edits that are in view. A failure leaves "an earlier song", until the next time. */
async function completeSongs() {
  const edits = [...cards.values()].filter((card) => !card.element.hidden && card.source?.job);
  const songs = [...new Set(edits.map((card) => card.job.song))].filter((song) => !completed.has(song));
  songs.forEach((song) => completed.set(song, false));
  for (let some; (some = songs.splice(0, SONGS_A_REQUEST)).length; ) {
    const page = await ask("GET", `v1/jobs?limit=${LARGEST_PAGE}&song=${some}`).catch(() => null);
    page?.data.forEach(put);
    some.forEach((song) => (page ? completed.set(song, !page.has_more) : completed.delete(song)));
    arrange();
  }
}

export function show(job) {
  const before = cards.get(job.id)?.job;
  put(job);
  arrange();
  if (before?.trashed !== job.trashed) completeSongs();
  // Only the server knows what a search finds.
  if (view.q && (before?.request.title !== job.request.title || before?.trashed !== job.trashed)) {
    attempt(problem, () => read(wanted(), { until: view.floor }));
  }
  emit("job-shown");
}

export function remove({ id }) {
  deleted.add(id);
  const card = cards.get(id);
  if (card?.element.contains(document.activeElement)) find("#library").focus({ preventScroll: true });
  if (card?.job.status === "queued") forgive("line");
  card?.close();
  cards.delete(id);
  arrange();
  playNext();
}

/** Reads the jobs for a view that come `before` an id: a page of them, or with `until` all down to that id. */
async function read({ q, isPicky, trashed }, { before, until }) {
  const reading = ++readings;
  const known = new Map([...cards].map(([id, card]) => [id, card.job]));
  const jobs = [];
  let page;
  do {
    const limit = until === undefined ? PAGE : Math.min(LARGEST_PAGE, Math.max(PAGE, cards.size));
    const query = new URLSearchParams({ limit, q, trashed, ...(isPicky && { favourite: true }) });
    if (jobs.length || before) query.set("before", jobs.at(-1)?.id ?? before);
    page = await ask("GET", `v1/jobs?${query}`);
    jobs.push(...page.data);
  } while (page.has_more && jobs.at(-1).id > until);
  if (reading !== readings) return;

  const found = new Set([...(before ? view.found : []), ...jobs.map((job) => job.id)]);
  view = { q, isPicky, trashed, found, floor: page.has_more ? jobs.at(-1).id : "" };
  isLoaded = true;
  jobs.forEach(put);
  jobs.forEach((job) => known.delete(job.id));
  arrange();
  // The others that should have come were deleted or changed while nobody listened. A link or the player may hold more.
  for (const [id, job] of known) {
    const card = cards.get(id);
    const isMissing = isInView(job) && !(id >= before);
    if (card?.job === job && (isMissing || card.revision < 0)) await fetchJob(id);
  }
  arrange();
  emit("job-shown");
  completeSongs();
}

const isPressed = (button) => button.ariaPressed === "true";
const wanted = () => ({ q: search.value.trim(), isPicky: isPressed(favourites), trashed: isPressed(trash) });

/** Reads again as much as was shown. */
export async function reload() {
  // A server that has restarted counts revisions from 0 again.
  for (const card of cards.values()) card.revision = -1;
  completed.clear();
  await read(wanted(), { until: isLoaded && cards.size ? view.floor || [...cards.keys()].sort()[0] : undefined });
  emit("library-loaded");
}

async function searchAgain() {
  clearTimeout(searchTimer);
  revealed.clear();
  await attempt(problem, () => read(wanted(), {}));
  // Or the list would go on showing another search's songs.
  if (problem.dataset.cause === "connection") searchTimer = setTimeout(searchAgain, RETRY_MS);
}

search.oninput = () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(searchAgain, 200);
};
for (const filter of [favourites, trash]) {
  filter.onclick = () => {
    filter.ariaPressed = String(!isPressed(filter));
    searchAgain();
  };
}
older.onclick = () => attempt(problem, () => read(view, { before: view.floor }));

on("job", show);
on("deleted", remove);
on("offline", () => cards.forEach((card) => card.showStatus()));
on("submitted", (job) => {
  revealed.add(job.id);
  show(job);
  const card = cards.get(job.id);
  if (!card) return;
  playInTurn(card.takes[0]);
  card.element.scrollIntoView({ block: "nearest" });
});
on("reveal", ({ job, take }) => attempt(problem, async () => {
  if (!cards.has(job)) await fetchJob(job);
  revealed.add(job);
  arrange();
  completeSongs();
  const element = cards.get(job)?.takes[take - 1].element;
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: "center" });
}));
