// The list of jobs, and searching it. A card that a search leaves out is only hidden, so its song plays on.

import { ask } from "./api.js";
import { Card } from "./card.js";
import { emit, find, on, write } from "./dom.js";
import { playInTurn, playNext } from "./player.js";
import { attempt, forgive } from "./problems.js";

const [PAGE, LARGEST_PAGE] = [20, 1000];
const RETRY_MS = 3000;
const [list, older, search, favourites, problem] =
  ["#jobs", "#older", "#search", "#favourites", "#library-problem"].map(find);

const cards = new Map();
const deleted = new Set();
/** The jobs that are shown whatever the search, as a link led to them. */
const revealed = new Set();
/** What the list shows: jobs with all of the `words`, with a favourite if `isPicky`, from the id `floor` on. */
let view = { words: [], isPicky: false, floor: "" };
/** Counts the readings of the list, so that a late answer to an old search is dropped. */
let readings = 0;
let isLoaded = false;
let searchTimer;

/** As the server searches. */
function isInView({ id, request, takes }) {
  const text = () => ["title", "artist", "album", "caption", "lyrics"].map((name) => request[name] ?? "").join("\n").toLowerCase();
  return id >= view.floor && (!view.isPicky || takes.some((take) => take.favourite)) &&
    view.words.every((word) => text().includes(word));
}

function arrange() {
  let count = 0;
  for (const [id, card] of cards) {
    card.element.hidden = !revealed.has(id) && !isInView(card.job);
    count += !card.element.hidden;
    if (card.source) card.showOrigin(deleted.has(card.source.job) ? null : cards.get(card.source.job)?.job);
  }
  const isSearch = view.words.length > 0 || view.isPicky;
  find("#empty").hidden = !isLoaded || count > 0;
  write(find("#empty"), isSearch ? "No song matches." : "Your songs will appear here, and start to play while they are still being made.");
  older.hidden = !view.floor;
}

function put(job) {
  if (deleted.has(job.id)) return;
  if (!cards.has(job.id)) {
    cards.set(job.id, new Card(job));
    const next = [...list.children].find((other) => other.dataset.id < job.id);
    list.insertBefore(cards.get(job.id).element, next ?? null);
  }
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

/** Gets the jobs that those in view came from, for their titles. A failure leaves "an earlier song". */
async function fetchParents() {
  const ids = [...cards.values()].filter((card) => !card.element.hidden).map((card) => card.source?.job);
  for (const id of new Set(ids)) {
    if (!id || cards.has(id) || deleted.has(id)) continue;
    await fetchJob(id).catch(() => {});
    arrange();
  }
}

export function show(job) {
  const isNew = !cards.has(job.id);
  put(job);
  arrange();
  if (isNew) fetchParents();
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
async function read({ words, isPicky }, { before, until }) {
  const reading = ++readings;
  const known = new Map([...cards].map(([id, card]) => [id, card.job]));
  const jobs = [];
  let page;
  do {
    const limit = until === undefined ? PAGE : Math.min(LARGEST_PAGE, Math.max(PAGE, cards.size));
    const query = new URLSearchParams({ limit, q: words.join(" "), ...(isPicky && { favourite: true }) });
    if (jobs.length || before) query.set("before", jobs.at(-1)?.id ?? before);
    page = await ask("GET", `v1/jobs?${query}`);
    jobs.push(...page.data);
  } while (page.has_more && jobs.at(-1).id > until);
  if (reading !== readings) return;

  view = { words, isPicky, floor: page.has_more ? jobs.at(-1).id : "" };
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
  fetchParents();
}

const wanted = () => ({ words: search.value.toLowerCase().split(/\s+/).filter(Boolean), isPicky: favourites.ariaPressed === "true" });

/** Reads again as much as was shown. */
export async function reload() {
  // A server that has restarted counts revisions from 0 again.
  for (const card of cards.values()) card.revision = -1;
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
favourites.onclick = () => {
  favourites.ariaPressed = String(favourites.ariaPressed !== "true");
  searchAgain();
};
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
  fetchParents();
  const element = cards.get(job)?.takes[take - 1].element;
  element?.focus({ preventScroll: true });
  element?.scrollIntoView({ block: "center" });
}));
