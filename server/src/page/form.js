// The form: what it holds, how a song's text and settings come into it, and sending it.

import { adapters, checkAdapters, offerAdapters, setAdapters } from "./adapters.js";
import { ask } from "./api.js";
import { changesIn, check, fault, fieldsOf, fill, pointAt, valuesOf } from "./controls.js";
import { button, choose, emit, find, on, write } from "./dom.js";
import { showDrafts } from "./draft-list.js";
import * as drafts from "./drafts.js";
import { countTokens } from "./editor.js";
import { VERBS, editFields, explain, isCopy, openingValues } from "./edits.js";
import { EXAMPLES } from "./examples.js";
import { FileFields } from "./file-fields.js";
import { complain } from "./problems.js";
import { everythingOf, recipeOf, soundOf, textOf } from "./settings.js";
import { RENDERING, hasWords, presetWith, qualityOf, renderingOf, titleOf } from "./songs.js";
import { clock, parseTime } from "./time.js";

/** A second press within this time is taken for a slip. */
const SETTLE_MS = 600;

const form = find("#song");
const controls = form.elements;
const file = new FileFields(find("#file"), "m3.cover");
const BLANK = { ...valuesOf(form), lora: [], cover: null };

/** The take that is being edited, if any. See edits.js. */
let source = null;
/** The text that is also in the library or among the examples, by field. */
let safe = {};

const values = () => ({ ...valuesOf(form), lora: adapters(), cover: file.cover });
const draft = () => ({ values: values(), source, safe });
const pick = (from, names) => Object.fromEntries(names.filter((name) => name in from).map((name) => [name, from[name]]));

function setValues(given) {
  fill(form, given);
  if (given.lora) setAdapters(given.lora);
  if (given.cover !== undefined) file.cover = given.cover;
}

const lengthClash = ({ duration, min_duration }) => min_duration > duration
  ? `“At least” is ${clock(min_duration, 2)}, but “Length” cuts the song at ${clock(duration, 2)}. Change one of them.`
  : "";

/** Brings all that depends on the values up to date. */
function show() {
  const mode = source?.kind ?? "new";
  for (const part of form.querySelectorAll("[data-modes]")) part.hidden = !part.dataset.modes.split(" ").includes(mode);
  write(find("#source p"), source ? explain(source) : "");
  write(controls.make, VERBS[mode]);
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
  complain(find("#problem"));
  find("#unsaved").hidden = drafts.save(draft());
  show();
}

function goTo(control) {
  changed();
  control.focus({ preventScroll: true });
  form.scrollIntoView({ block: "start" });
}

/** Ends an edit, and gives back the settings that it displaced. */
function endEdit() {
  if (source) setValues(source.before);
  source = null;
}

function openDraft(other) {
  drafts.setAside();
  ({ source = null, safe } = other);
  setValues({ ...BLANK, variant: controls.variant.value, ...other.values });
  // It is this tab's now, and would otherwise stay in the list as an old version of itself.
  if (drafts.save(draft())) drafts.discard(other);
  goTo(controls.caption);
}

/** Puts text in the form, after asking if that displaces unsent text. Gives false if the user cancels. */
async function takeText(text, moreAnswers) {
  const isExample = (name) => Object.values(EXAMPLES).some((example) => example[name] === controls[name].value);
  const isDisplaced = (name) => name in text && text[name] !== controls[name].value && !isExample(name);
  if (drafts.unsent(draft()).some(isDisplaced)) {
    const question = "The form has text that you have not sent. If you replace it, it is kept under “Unsent drafts”.";
    const answer = await choose(question, { replace: "Replace my text", ...moreAnswers });
    if (answer !== "replace") return Boolean(answer);
    drafts.save(draft());
    drafts.setAside();
  }
  setValues(text);
  safe = { ...safe, ...pick(text, drafts.TEXT) };
  return true;
}

export async function useText({ request }) {
  if (!(await takeText(textOf(request)))) return;
  endEdit();
  goTo(controls.caption);
}

export async function useEverything(job) {
  const recipe = job.takes[0].done ? await recipeOf(job, 1) : null;
  if (!(await takeText(textOf(job.request)))) return;
  endEdit();
  setValues(everythingOf(job, recipe));
  goTo(controls.caption);
}

/** Makes the next job an edit of a take. `span` has the seconds `from` and `to`. */
export async function startEdit(kind, job, take, span) {
  const { request } = job;
  const sound = soundOf(request, await recipeOf(job, take));
  const isUnderWay = source?.kind === kind && source.job === job.id && source.take === take;
  if (isUnderWay) {
    setValues(pick(openingValues(kind, span, sound), ["from", "to"]));
  } else {
    // A re-render has no use for the form's text, and leaves it be.
    if (kind !== "replay" && !(await takeText(textOf(request), { keep: "Use my text with this take" }))) return;
    endEdit();
    const opening = { ...sound, ...openingValues(kind, span, sound) };
    source = {
      kind, take, sound,
      job: job.id,
      name: `take ${take} of “${titleOf(request)}”`,
      seconds: job.takes[take - 1].seconds,
      hasWords: hasWords(request.lyrics),
      before: pick(values(), Object.keys(opening)),
    };
    setValues(opening);
  }
  goTo(kind === "replay" ? controls.make : controls.from);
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
  const fields = { ...fieldsOf(form), lora: adapters() };
  if (lengthClash(fields)) throw fault("min_duration", lengthClash(fields));
  fields.lrc &&= source?.kind === "replay" ? source.hasWords : hasWords(fields.lyrics ?? "");
  return { ...(source ? editFields(source, fields) : fields), cover: await file.coverField() };
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  complain(find("#problem"));
  try {
    const [edit, sent, fields] = [source, draft(), await request()];
    const job = await ask("POST", "v1/jobs", fields);
    safe = { ...safe, ...pick(fields, drafts.TEXT) };
    if (!drafts.unsent({ ...sent, safe }).length) drafts.discard(sent);
    if (source === edit) endEdit();
    changed();
    emit("submitted", job);
    await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  } catch (error) {
    complain(find("#problem"), error);
    pointAt(form, error);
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
find("#source button").onclick = () => {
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
  find("#examples").append(button("chip", name, async () => (await takeText(text)) && changed()));
}
on("span-chosen", ({ job, take, from, to }) => {
  if (source?.kind !== "replace" || source.job !== job || source.take !== take) return;
  setValues({ from: clock(from, 2), to: clock(to, 2) });
  changed();
});
on("library-loaded", show);
addEventListener("storage", () => showDrafts(draft(), openDraft));

const stored = drafts.load();
if (stored) {
  ({ source = null, safe } = stored);
  setValues(stored.values);
}
show();
