// One job in the library.

import { ask, send } from "./api.js";
import { choose, emit, find, fromTemplate, write } from "./dom.js";
import { useEverything, useText } from "./form.js";
import { attempt, plainly } from "./problems.js";
import { showProgress, statusOf } from "./progress.js";
import { describeEdit, isInstrumental, isOpen, qualityOf, sourceOf, titleOf } from "./songs.js";
import { Take } from "./take.js";

const SEAMS = "The seams of a replaced section are unheard on the real model, so listen at both ends.";

export class Card {
  revision = -1;

  constructor(job) {
    const { id, request } = job;
    this.job = job;
    this.path = `v1/jobs/${id}`;
    this.source = sourceOf(request);
    this.element = fromTemplate("#job");
    this.element.dataset.id = id;
    this.takes = job.takes.map((_, index) => new Take(job, index + 1));
    this.part(".takes").append(...this.takes.map((take) => take.element));
    write(this.part(".caption"), request.caption);
    write(this.part(".lyrics"), isInstrumental(request) ? "Instrumental" : request.lyrics);
    this.part(".origin").hidden = !this.source;
    if (this.source) write(this.part(".origin span"), describeEdit(request));
    this.part(".origin button").onclick = () => emit("reveal", this.source);
    const cover = this.part(".cover");
    cover.onerror = () => (cover.hidden = true);
    if (request.cover) Object.assign(cover, { hidden: false, src: `${this.path}/cover` });

    this.#act(".reuse", () => useText(this.job));
    this.#act(".reuse-all", () => useEverything(this.job));
    this.#act(".cancel", async () => emit("job", await ask("POST", `${this.path}/cancel`)));
    this.#act(".retry", async () => emit("submitted", await ask("POST", `${this.path}/retry`)));
    this.#act(".delete", () => this.#delete());
    this.part(".rename").onclick = () => this.#showRenaming(true);
    const renaming = this.part(".renaming");
    renaming.onkeydown = (event) => {
      if (event.key === "Escape") this.#showRenaming(false);
    };
    renaming.querySelector("[type=button]").onclick = () => this.#showRenaming(false);
    renaming.onsubmit = (event) => {
      event.preventDefault();
      attempt(this.part(".trouble"), async () => {
        emit("job", await ask("PATCH", this.path, { title: renaming.elements[0].value.trim() || null }));
        this.#showRenaming(false);
      });
    };
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  /** Gives a button an action, which it does once at a time. */
  #act(selector, action) {
    const button = this.part(selector);
    button.onclick = async () => {
      if (button.ariaBusy === "true") return;
      button.ariaBusy = "true";
      await attempt(this.part(".trouble"), action);
      button.ariaBusy = "false";
    };
  }

  async #delete() {
    const question = `Delete “${titleOf(this.job.request)}”, with all its takes?`;
    if (!(await choose(question, { delete: "Delete it" }))) return;
    await send("DELETE", this.path).catch((error) => error.status === 404 || Promise.reject(error));
    emit("deleted", this.job);
  }

  #showRenaming(isShown) {
    const input = this.part(".renaming input");
    this.part(".renaming").hidden = !isShown;
    this.part("h3").hidden = this.part(".rename").hidden = isShown;
    if (!isShown) return this.part(".rename").focus();
    input.value = titleOf(this.job.request);
    input.focus();
    input.select();
  }

  /** `parent` is the job that it came from, or null if that is gone, or undefined if it is not known yet. */
  showOrigin(parent) {
    const { job, take } = this.source;
    const name = parent ? `“${titleOf(parent.request)}”` : parent === null ? "a deleted song" : "an earlier song";
    write(this.part(".origin button"), job ? `take ${take} of ${name}` : "a recipe file");
    this.part(".origin button").disabled = !job || parent === null;
  }

  /** With no server, what a job was last doing is no longer known. */
  showStatus() {
    const isUnknown = isOpen(this.job) && document.body.classList.contains("offline");
    this.element.dataset.status = isUnknown ? "unknown" : this.job.status;
    write(this.part(".status"), isUnknown ? "No connection" : statusOf(this.job));
    showProgress(this.part(".progress"), isUnknown ? {} : this.job);
  }

  update(job) {
    const { request, status } = job;
    const title = titleOf(request);
    const hadFocus = document.activeElement === this.part(".cancel");
    if (this.job.status !== status) {
      write(find("#announcer"), `${statusOf(job)}: ${title}`);
      write(this.part(".trouble"), "");
    }
    this.job = job;
    this.revision = job.revision;
    write(this.part("h3"), title);
    write(this.part(".facts"), [
      request.artist,
      new Date(job.created * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
      qualityOf(request),
      request.variant,
      ...(request.lora ?? []).map((adapter) => adapter.replace(/:([^:]*):([^:]*)$/, " $1/$2")),
    ].filter(Boolean).join(" · "));
    this.showStatus();
    this.part(".cancel").hidden = !isOpen(job);
    this.part(".delete").hidden = isOpen(job);
    this.part(".retry").hidden = isOpen(job) || status === "done";
    // Not to another button, which a second press would set off.
    if (hadFocus && !isOpen(job)) this.element.focus({ preventScroll: true });
    write(this.part(".failure"), job.error ? plainly(job.error) : "");
    write(this.part(".notices"), [...job.notices.map(plainly), ...(request.replace ? [SEAMS] : [])].join("\n"));
    this.part(".takes").hidden = status !== "running" && !job.takes.some((take) => take.done);
    this.takes.forEach((take) => take.update(job));
  }

  close() {
    this.takes.forEach((take) => take.close());
    this.element.remove();
  }
}
