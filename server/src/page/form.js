// The form: what it holds, how a song's text and settings come into it, and sending it.
//
// It shows the user's draft, or else an edit, which has values of its own while the draft waits unchanged.

import { adapters, checkAdapters, offerAdapters, setAdapters } from "./adapters.js";
import { ask } from "./api.js";
import { changesIn, check, fault, fieldsOf, fill, pointAt, valuesOf } from "./controls.js";
import { button, choose, emit, find, on, write } from "./dom.js";
import { showDrafts } from "./draft-list.js";
import * as drafts from "./drafts.js";
import { countTokens } from "./editor.js";
import { VERBS, editFields, editOf, explain, isCopy, spanValues } from "./edits.js";
import { EXAMPLES } from "./examples.js";
import { FileFields } from "./file-fields.js";
import { complain } from "./problems.js";
import { everythingOf, recipeOf, textOf } from "./settings.js";
import { RENDERING, hasWords, presetWith, qualityOf, renderingOf, sourceOf } from "./songs.js";
import { submit } from "./submit.js";
import { clock, parseTime } from "./time.js";

/** A second press within this time is taken for a slip. */
const SETTLE_MS = 600;

const form = find("#song");
const controls = form.elements;
const problem = find("#problem");
const file = new FileFields(find("#file"));
const BLANK = { ...valuesOf(form), lora: [], cover: null };

/** Beside the form's values, the parts of a draft. See drafts.js. */
let [safe, source, parked] = [{}, null, null];

const values = () => ({ ...valuesOf(form), lora: adapters(), cover: file.cover });
const draft = () => ({ values: values(), safe, source, parked });
const pick = (from, names) => Object.fromEntries(names.filter((name) => name in from).map((name) => [name, from[name]]));
/** The text among some values, as text that can be had again, from a `job` if one is given. */
const asSafe = (given, job) =>
  Object.fromEntries(Object.entries(pick(given, drafts.TEXT)).map(([name, text]) => [name, { text, job }]));

function setValues(given) {
  fill(form, given);
  if (given.lora) setAdapters(given.lora);
  if (given.cover !== undefined) file.cover = given.cover;
}

/** Puts a whole draft in the form, and leaves nothing of what was there. */
function setDraft(given) {
  ({ safe = {}, source = null, parked = null } = given);
  const sections = source?.sections ?? [];
  const label = ({ name, lyrics }) => [name.replace(":", " "), lyrics.split("\n")[1]].filter(Boolean).join(" · ");
  controls.section.length = 1;
  controls.section.append(...sections.map((section) => new Option(label(section), section.name)));
  controls.section.parentElement.hidden = !sections.length;
  setValues({ ...BLANK, ...given.values });
}

const lengthClash = ({ duration, min_duration }) => min_duration > duration
  ? `“At least” is ${clock(min_duration, 2)}, but “Length” cuts the song at ${clock(duration, 2)}. Change one of them.`
  : "";

/** Brings all that depends on the values up to date. */
function show() {
  const mode = source?.kind ?? "new";
  for (const part of form.querySelectorAll("[data-modes]")) part.hidden = !part.dataset.modes.split(" ").includes(mode);
  write(find("#source p"), source ? explain(source, values()) : "");
  find("#source .mine").hidden = mode === "replay" || !parked || !drafts.unsent(parked).length;
  write(controls.make, VERBS[mode]);
  controls.section.dataset.shown = controls.section.value;
  controls.words.disabled = controls.instrumental.checked;

  const fields = fieldsOf(form);
  const isCustom = presetWith(renderingOf(fields)) !== fields.preset;
  find("#custom").hidden = !isCustom;
  write(find("#custom span"), isCustom ? `Settings under Advanced override the quality (${qualityOf(fields)}).` : "");
  find("#copy").hidden = !isCopy(source, values());
  write(find("#clash"), lengthClash(fields));
  write(find("#advanced .changes"), changesIn(find("#advanced")).join(" · "));
  write(find("#file .changes"), [...changesIn(find("#file")), file.cover?.name].filter(Boolean).join(" · "));
  if (mode === "replace") emit("span-typed", { ...source, from: parseTime(controls.from.value), to: parseTime(controls.to.value) });
  showDrafts(draft(), openDraft);
  countTokens();
}

function changed() {
  complain(problem);
  find("#unsaved").hidden = drafts.save(draft());
  show();
}

function goTo(control) {
  changed();
  control.focus({ preventScroll: true });
  form.scrollIntoView({ block: "start" });
}

/** Ends an edit, and brings back the user's draft. */
function endEdit() {
  if (!source) return;
  drafts.setAside({ ...draft(), parked: null });
  setDraft(parked ?? {});
}

/** Text is no longer safe once its song is deleted, which may happen anywhere and at any time. */
async function forgetDeleted({ safe }) {
  for (const id of new Set(Object.values(safe).map(({ job }) => job).filter(Boolean))) {
    const job = await ask("GET", `v1/jobs/${id}`).catch(() => null);
    if (!job || job.trashed) for (const name in safe) if (safe[name].job === id) delete safe[name];
  }
}

async function openDraft(other) {
  await Promise.all([draft(), parked].filter(Boolean).map(forgetDeleted));
  drafts.setAside(draft());
  setDraft(other);
  // It is this tab's now, and would otherwise stay in the list as an old version of itself.
  if (drafts.save(draft())) drafts.discard(other);
  goTo(controls.caption);
}

/** Asks before `text` takes the place of any in a draft that is nowhere else. Gives false if the user cancels. */
async function makeRoom(old, text) {
  const displaced = drafts.TEXT.filter((name) => name in text && text[name] !== old.values[name]);
  await forgetDeleted(old);
  if (!drafts.unsent(old).some((name) => displaced.includes(name))) return true;
  const question = "The form has text that is in none of your songs. If you replace it, it is kept under “Unsent drafts”.";
  if (!(await choose(question, { replace: "Replace my text" }))) return false;
  drafts.setAside({ ...old, parked: null });
  return true;
}

/** Puts values in the form, whose text can be had again, if the user agrees. */
async function adopt(given, job) {
  if (!(await makeRoom(draft(), given))) return false;
  setValues(given);
  safe = { ...safe, ...asSafe(given, job) };
  changed();
  return true;
}

/** Begins a new song with some of a job's values. */
async function startFrom(given, job) {
  if (!(await makeRoom(source ? parked ?? { values: {}, safe: {} } : draft(), given))) return;
  endEdit();
  setValues(given);
  safe = { ...safe, ...asSafe(given, job.id) };
  goTo(controls.caption);
}

export const useText = (job) => startFrom(textOf(job.request), job);

export async function useEverything(job) {
  const isDone = job.takes[0].done;
  if (sourceOf(job.request)) {
    const question = "This version is an edit, so its settings alone make another tune." +
      (isDone ? " To keep this one, re-render it." : "");
    const answer = await choose(question, { ...(isDone && { replay: "Re-render it" }), settings: "Use them for a new tune" });
    if (answer !== "settings") return answer && startEdit("replay", job, 1);
  }
  await startFrom(everythingOf(job, isDone ? await recipeOf(job, 1) : null), job);
}

/** Makes the next job an edit of a take. `span` has the seconds `from` and any `to`. */
export async function startEdit(kind, job, take, span) {
  if (source?.kind === kind && source.job === job.id && source.take === take) {
    if (kind !== "replay") setValues(spanValues(span));
  } else {
    const edit = await editOf(kind, job, take, span);
    endEdit();
    setDraft({ ...edit, safe: asSafe(edit.values, job.id), parked: draft() });
  }
  goTo(kind === "replay" ? controls.make : controls.from);
}

/** Narrows the lyrics to the chosen section's, and the span too if its times are known. */
async function chooseSection() {
  const chosen = source.sections.find(({ name }) => name === controls.section.value);
  const given = { section: controls.section.value, lyrics: (chosen ?? source).lyrics, ...(chosen?.to && spanValues(chosen)) };
  // In case the user keeps the lyrics that are there.
  controls.section.value = controls.section.dataset.shown;
  await adopt(given, source.job);
}

async function writeCaption() {
  const fields = find("#describe");
  try {
    check(fields);
    await adopt(await ask("POST", "v1/caption", fieldsOf(fields)));
  } catch (error) {
    pointAt(fields, problem, error);
  }
}

/** Takes in what the server has to offer. */
export function offer(model) {
  const chosen = controls.variant.value;
  controls.variant.replaceChildren(...model.variants.map((name) => new Option(name, name, false, name === chosen)));
  offerAdapters(model.adapters);
  controls.lrc.disabled = !model.lrc;
  write(find("#sync-hint"), model.lrc ? "The timing is unverified on the real model." : "This model cannot sync lyrics.");
  show();
}

async function request() {
  check(form);
  checkAdapters();
  const fields = { ...fieldsOf(form), lora: adapters(), cover: await file.coverField() };
  if (lengthClash(fields)) throw fault("min_duration", lengthClash(fields));
  const keepsWords = source?.hasWords && (source.kind === "replay" || "section" in fields);
  fields.lrc &&= keepsWords || hasWords(fields.lyrics ?? "");
  // A re-render shows no text, but keeps the title.
  return source ? editFields(source, { title: controls.title.value || undefined, ...fields }) : fields;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  complain(problem);
  try {
    const [sent, fields] = [draft(), await request()];
    const job = await submit("v1/jobs", fields);
    const nowSafe = asSafe(fields, job.id);
    if (!drafts.unsent({ ...sent, safe: { ...sent.safe, ...nowSafe } }).length) drafts.discard(sent);
    // The user may have turned to something else meanwhile.
    if (source === sent.source) {
      safe = { ...safe, ...nowSafe };
      endEdit();
    }
    changed();
    emit("submitted", job);
    await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  } catch (error) {
    pointAt(form, problem, error);
  }
  form.ariaBusy = "false";
};
form.onkeydown = (event) => {
  if (event.key !== "Enter") return;
  if (event.ctrlKey || event.metaKey) form.requestSubmit();
  // Enter after typing a title or a time must not start minutes of work.
  if (event.ctrlKey || event.metaKey || event.target.matches("input:not([type=file])")) event.preventDefault();
};
form.addEventListener("input", changed);
controls.section.oninput = (event) => event.stopPropagation();
controls.section.onchange = chooseSection;
controls.compose.onclick = writeCaption;
find("#source .mine").onclick = async () => {
  const text = pick(parked.values, [...drafts.unsent(parked), "instrumental", "literal_lyrics"]);
  if (await adopt(text)) controls.caption.focus();
};
find("#source .leave").onclick = () => {
  endEdit();
  goTo(controls.caption);
};
find("#custom button").onclick = () => {
  setValues(pick(BLANK, RENDERING));
  changed();
  form.querySelector("[name=preset]:checked").focus();
};
for (const [name, example] of Object.entries(EXAMPLES)) {
  const text = { title: "", instrumental: !example.lyrics, ...example };
  find("#examples").append(button("chip", name, () => adopt(text)));
}
on("span-chosen", (span) => {
  if (source?.kind !== "replace" || source.job !== span.job || source.take !== span.take) return;
  setValues(spanValues(span));
  changed();
});
on("library-loaded", show);
addEventListener("storage", () => showDrafts(draft(), openDraft));

setDraft(drafts.load() ?? {});
show();
