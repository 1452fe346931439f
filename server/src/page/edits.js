// What the form says and sends when it re-renders, continues or replaces part of a take.
//
// A source has the `kind` of edit, the `job` and `take`, the take's `name`, `seconds`, `sound`, `lyrics` and `sections`,
// and whether it `hasWords`.

import { ask } from "./api.js";
import { fault } from "./controls.js";
import { SAMPLING, fileOf, recipeOf, soundOf, textOf } from "./settings.js";
import { RENDERING, hasWords, titleOf } from "./songs.js";
import { FRAME_RATE, clock } from "./time.js";

export const VERBS = { new: "Make song", replay: "Re-render", continue: "Continue song", replace: "Replace section" };

const EXPLANATIONS = {
  replay: (name) => `Re-rendering ${name}: the same performance, at the quality that you choose below.`,
  continue: (name) => `Continuing ${name}. It stays as it is up to “From”, and any new words hold from there.`,
  replace: (name) => `Replacing a section of ${name}. Change the words below, or keep them. The tries that lead ` +
    "best into what follows become the takes. Nobody has yet heard such seams on the real model, so listen at both ends.",
};

export function explain(source, { lora }) {
  const names = new Intl.ListFormat("en").format(lora.map((text) => `“${text.replace(/(:[^:]*){2}$/, "")}”`));
  const adapters = ` This edit uses the adapter${lora.length > 1 ? "s" : ""} ${names}, as set below.`;
  return EXPLANATIONS[source.kind](source.name) + (lora.length ? adapters : "");
}

/** An edit of a take: its `source`, and the `values` that it begins with, which are all the take's own. */
export async function editOf(kind, job, take, span) {
  const { id, request, takes } = job;
  const recipe = await recipeOf(job, take);
  const [sound, text] = [soundOf(request, recipe), textOf(request)];
  // Lyrics that cannot be split can still be changed whole.
  const listed = kind === "replace" && (await ask("GET", `v1/jobs/${id}/takes/${take}/sections`).catch(() => null));
  const source = {
    kind, take, sound,
    job: id,
    name: `take ${take} of “${titleOf(request)}”`,
    seconds: takes[take - 1].seconds,
    lyrics: text.lyrics,
    sections: (text.lyrics && listed?.data) || [],
    hasWords: hasWords(request.lyrics),
  };
  return { source, values: { ...text, ...sound, ...fileOf(job, recipe), ...openingValues(kind, span, sound) } };
}

/** A span of seconds, as the form has it. */
export const spanValues = ({ from, to }) => ({ from: clock(from, 2), ...(to && { to: clock(to, 2) }) });

function openingValues(kind, span, sound) {
  // A draft is re-rendered to make it final.
  const preset = sound.preset === "reference" ? "reference" : "standard";
  if (kind === "replay") return { preset, ...Object.fromEntries(RENDERING.map((name) => [name, ""])) };
  // The take's own seed would only go the same way again.
  return { seed: "", ...spanValues(span) };
}

const isSame = (ours, theirs) => String(ours) === String(theirs);

/** Whether a re-render would only copy its take. */
export const isCopy = (source, values) =>
  source?.kind === "replay" && Object.entries(source.sound).every(([name, value]) => isSame(values[name], value));

/** Checks the form's fields against the take, and gives those of the job. */
export function editFields({ kind, job, take, seconds, sound }, fields) {
  const late = ["from", "to"].find((name) => fields[name] > seconds + 0.5);
  if (late) throw fault(late, `The take ends at ${clock(seconds, 1)}.`);
  if (kind === "replace" && Math.round(Math.min(fields.to, seconds) * FRAME_RATE) <= Math.round(fields.from * FRAME_RATE)) {
    throw fault("to", "“To” must be later than “From”.");
  }
  if (fields.takes > (fields.candidates ?? 8) && kind === "replace") {
    throw fault("candidates", "“Tries” must be at least as many as “Takes”.");
  }
  return {
    // A field that is left out would be the take's, and not what its empty box shows.
    ...(kind === "replay" ? { guidance: SAMPLING.guidance } : SAMPLING),
    inherit: false,
    ...fields,
    // The recipe's own adapters are checked against their hashes.
    lora: isSame(fields.lora, sound.lora) ? undefined : fields.lora,
    [kind]: { job, take },
  };
}
