// One job in the library: a version of a song.

import { ask } from "./api.js";
import { emit, find, fromTemplate, write } from "./dom.js";
import { useEverything, useText } from "./form.js";
import { attempt, plainly } from "./problems.js";
import { showProgress, statusOf } from "./progress.js";
import { changesFrom, describeEdit, isInstrumental, isOpen, qualityOf, sourceOf, titleOf } from "./songs.js";
import { submit } from "./submit.js";
import { Take } from "./take.js";
import { bringBack, destroy, trash } from "./trash.js";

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
    if (this.source) write(this.part(".origin .kind"), describeEdit(request));
    this.part(".origin button").onclick = () => emit("reveal", this.source);
    const cover = this.part(".cover");
    cover.onerror = () => (cover.hidden = true);
    if (request.cover) Object.assign(cover, { hidden: false, src: `${this.path}/cover` });

    this.#act(".reuse", () => useText(this.job));
    this.#act(".reuse-all", () => useEverything(this.job));
    this.#act(".cancel", async () => emit("job", await ask("POST", `${this.path}/cancel`)));
    this.#act(".retry", async () => emit("submitted", await submit(`${this.path}/retry`)));
    this.#act(".delete", () => trash(this.job));
    this.#act(".restore", () => bringBack(this.job));
    this.#act(".destroy", () => destroy(this.job));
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
    const changes = parent ? changesFrom(parent.request, this.job.request) : [];
    write(this.part(".differences"), changes.map((change) => ` · ${change}`).join(""));
  }

  /** Which of a song's `count` versions it is, from 1. */
  showVersion(number, count) {
    write(this.part(".version"), count > 1 ? `Version ${number}` : "");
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
    if (job.trashed !== this.job.trashed) {
      if (this.element.contains(document.activeElement)) find("#library").focus({ preventScroll: true });
      if (job.trashed) this.takes.forEach((take) => take.silence());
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
    this.part(".delete").hidden = isOpen(job) || job.trashed;
    this.part(".restore").hidden = this.part(".destroy").hidden = !job.trashed;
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
