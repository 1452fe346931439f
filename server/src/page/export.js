// The dialog that saves a take in another format, at another level or with other tags. The model does not run.

import { send, unreachable } from "./api.js";
import { check, fieldsOf, fill, pointAt } from "./controls.js";
import { find, write } from "./dom.js";
import { saveBlob } from "./download.js";
import { FileFields } from "./file-fields.js";
import { complain, plainly } from "./problems.js";
import { fileStem, titleOf } from "./songs.js";

const dialog = find("#export");
const form = dialog.querySelector("form");
const file = new FileFields(dialog.querySelector(".file"));
const [problem, outcome] = [".error", ".outcome"].map((selector) => dialog.querySelector(selector));
let job, number;

/** The format and the level stay from one export to the next, as for an EP. The names and the cover are each take's own. */
export function offerExport(ofJob, take, isDraft) {
  const { request } = ofJob;
  if (ofJob.id !== job?.id || take !== number || request.title !== job.request.title) {
    fill(form, { title: titleOf(request), artist: request.artist ?? "", album: request.album ?? "" });
    file.cover = null;
  }
  [job, number] = [ofJob, take];
  write(dialog.querySelector("h2"), `Export take ${number}`);
  dialog.querySelector(".rough").hidden = !isDraft;
  form.oninput();
  dialog.showModal();
}

form.oninput = () => {
  complain(problem);
  write(outcome, "");
};
form.onsubmit = async (event) => {
  event.preventDefault();
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  form.oninput();
  try {
    check(form);
    const fields = fieldsOf(form);
    const path = `v1/jobs/${job.id}/takes/${number}/export`;
    const stem = fileStem({ ...job, request: { ...job.request, title: fields.title } }, number);
    const name = `${stem}-export.${fields.format}`;
    write(outcome, "Exporting…");
    const response = await send("POST", path, { ...fields, cover: await file.coverField() });
    saveBlob(await response.blob().catch(unreachable), name);
    const warning = response.headers.get("x-warning");
    write(outcome, `Saved as ${name}.${warning ? `\n${plainly(warning)}` : ""}`);
  } catch (error) {
    write(outcome, "");
    pointAt(form, problem, error);
  }
  form.ariaBusy = "false";
};
dialog.querySelector(".close").onclick = () => dialog.close();
