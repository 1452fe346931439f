// What the form says and sends when it re-renders, continues or replaces part of a take.
//
// A source has the `kind` of edit, the `job` and `take`, the take's `name`, `seconds` and `sound`, whether it
// `hasWords`, and the values that the form had `before`.

import { fault } from "./controls.js";
import { SAMPLING } from "./settings.js";
import { RENDERING } from "./songs.js";
import { FRAME_RATE, clock } from "./time.js";

export const VERBS = { new: "Make song", replay: "Re-render", continue: "Continue song", replace: "Replace section" };

const EXPLANATIONS = {
  replay: (name) => `Re-rendering ${name}: the same performance, at the quality that you choose below.`,
  continue: (name) => `Continuing ${name}. It stays as it is up to “From”, and any new words hold from there.`,
  replace: (name) => `Replacing a section of ${name}. Change the words below, or keep them. The versions that lead ` +
    "best into what follows become the takes. Nobody has yet heard such seams on the real model, so listen at both ends.",
};

export const explain = (source) => EXPLANATIONS[source.kind](source.name);

/** The values that an edit begins with, beside the take's own sound. */
export function openingValues(kind, { from, to }, sound) {
  // A draft is re-rendered to make it final.
  const preset = sound.preset === "reference" ? "reference" : "standard";
  if (kind === "replay") return { preset, ...Object.fromEntries(RENDERING.map((name) => [name, ""])) };
  // The take's own seed would only go the same way again.
  return { seed: "", takes: 1, from: clock(from, 2), to: kind === "replace" ? clock(to, 2) : "", extend: "" };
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
    throw fault("candidates", "“Versions” must be at least as many as “Takes”.");
  }
  return {
    // A field that is left out would be the take's, and not what its empty box shows.
    ...(kind === "replay" ? { guidance: SAMPLING.guidance } : SAMPLING),
    ...fields,
    // The recipe's own adapters are checked against their hashes.
    lora: isSame(fields.lora, sound.lora) ? undefined : fields.lora,
    [kind]: { job, take },
  };
}
