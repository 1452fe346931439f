// One take: its waveform and lyrics, its share of the player, and what can be made from it.

import { ask, send, unreachable } from "./api.js";
import * as compare from "./compare.js";
import { emit, fromTemplate, on, write } from "./dom.js";
import { saveLink } from "./download.js";
import { offerExport } from "./export.js";
import { startEdit } from "./form.js";
import { Lyrics } from "./lyrics.js";
import * as player from "./player.js";
import { attempt, complain, plainly } from "./problems.js";
import { recipeOf } from "./settings.js";
import { fileStem, isDraft, stepsOf } from "./songs.js";
import { FRAME_RATE, clock } from "./time.js";
import { Waveform } from "./waveform.js";

/** The seconds that Replace offers when nothing is selected. */
const USUAL_SPAN = 10;
const scheme = matchMedia("(prefers-color-scheme: dark)");

export class Take {
  position = 0;
  seconds = 0;
  done = false;
  /** The seconds `from` and `to` that are selected, if any. */
  span = null;
  #closed = new AbortController();
  /** The state for which the waveform and lyrics were last asked for. */
  #fetched = "0,false,false";
  #isFetching = false;

  constructor(job, number) {
    this.job = job;
    this.number = number;
    this.steps = stepsOf(job.request);
    this.path = `v1/jobs/${job.id}/takes/${number}`;
    this.element = fromTemplate("#take");
    this.element.ariaLabel = `Take ${number}`;
    this.waveform = new Waveform(this.part(".wave"), this);
    this.lyrics = new Lyrics(this.part(".synced"), (seconds) => this.seek(seconds));

    const act = (selector, action) => (this.part(selector).onclick = (event) => {
      event.preventDefault();
      attempt(this.part(".trouble"), action);
    });
    this.part(".play").onclick = () => this.toggle();
    this.part(".unselect").onclick = () => {
      this.select();
      this.part("input").focus();
    };
    this.part(".unfetched button").onclick = () => this.#fetchAgain();
    act(".favourite", async () => emit("job", await ask("PATCH", this.path, { favourite: !this.state.favourite })));
    act(".compare", () => compare.choose(this));
    act(".export", () => offerExport(this.job, number, this.isDraft));
    act(".download", () => saveLink(this.part(".download"), `${this.path}/audio`));
    for (const link of [".recipe", ".lrc"]) act(link, () => saveLink(this.part(link)));
    for (const kind of ["replay", "continue", "replace"]) {
      act(`.${kind}`, () => startEdit(kind, this.job, number, this.#spanFor(kind)));
    }

    const { signal } = this.#closed;
    this.observer = new ResizeObserver(() => this.#fetch().then(() => this.show()));
    this.observer.observe(this.part(".wave"));
    scheme.addEventListener("change", () => this.show(), { signal });
    on("connected", () => !this.part(".unfetched").hidden && this.#fetchAgain(), signal);
    on("compared", () => this.#showComparing(), signal);
    on("span-typed", ({ job, take, from, to }) => {
      if (job !== this.job.id || take !== number) return;
      this.span = from < to ? { from, to } : null;
      this.show();
    }, signal);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  get state() {
    return this.job.takes[this.number - 1];
  }

  get isDraft() {
    return isDraft(this.steps);
  }

  get isClosed() {
    return this.#closed.signal.aborted;
  }

  #spanFor(kind) {
    const { position, seconds, span } = this;
    const isInside = position > 0 && position < seconds - 0.5;
    if (kind === "continue") return { from: isInside ? position : seconds };
    const from = isInside ? position : 0;
    return span ?? { from, to: Math.min(seconds, from + USUAL_SPAN) };
  }

  update(job) {
    this.job = job;
    const { seconds, done, warnings, seed, favourite, lrc } = this.state;
    // After a restart, an unfinished take begins again.
    if (seconds < this.seconds && !done) player.release(this);
    Object.assign(this, { seconds, done });
    this.extent = done ? seconds : Math.max(seconds, (job.progress.compose?.done ?? 0) / FRAME_RATE);
    this.element.hidden = !done && job.status !== "running";
    if (this.element.hidden) player.release(this);

    const rank = job.request.replace && job.takes.length > 1 && this.number === 1 ? " · best fit" : "";
    write(this.part(".name"), `Take ${this.number}${rank} · seed ${seed}`);
    const stem = fileStem(job, this.number);
    const files = { download: ["download", job.request.format ?? "wav"], recipe: ["recipe", "json"], lrc: ["lrc", "lrc"] };
    for (const [link, [route, extension]] of Object.entries(files)) {
      Object.assign(this.part(`.${link}`), { href: `${this.path}/${route}`, download: `${stem}.${extension}` });
    }
    this.#showComparing();
    this.part(".lrc").hidden = !lrc;
    this.part(".favourite").ariaPressed = String(favourite);
    this.part(".play").disabled = seconds === 0;
    this.part(".actions").hidden = !done;
    write(this.part(".warnings"), warnings.map(plainly).join("\n"));
    Object.assign(this.part("input"), { max: seconds, disabled: !done });
    this.#fetch();
    this.show();
  }

  #showComparing() {
    const side = compare.sideOf(this);
    write(this.part(".compare"), side ? `Comparing as ${side}` : compare.awaitsAnother() ? "Compare with A" : "Compare");
    this.part(".compare").classList.toggle("ready", Boolean(side));
  }

  /** Gets the waveform and the lyrics if they have changed and can be seen, one request at a time. */
  async #fetch() {
    const wanted = String([this.seconds, this.state.lrc, this.done]);
    if (this.#isFetching || wanted === this.#fetched || !this.element.clientWidth) return;
    [this.#isFetching, this.#fetched] = [true, wanted];
    const get = async (route, as) => (await send("GET", `${this.path}/${route}`))[as]().catch(unreachable);
    let [what, trouble] = ["waveform", ""];
    try {
      this.waveform.levels = new Uint8Array(await get("waveform", "arrayBuffer"));
      what = "recipe";
      if (this.done) this.steps ??= (await recipeOf(this.job, this.number)).settings.steps;
      what = "lyrics";
      if (this.state.lrc) this.lyrics.read(await get("lrc", "text"));
    } catch (error) {
      trouble = `The ${what} could not be loaded. ${plainly(error.message)}`;
    }
    write(this.part(".unfetched span"), trouble);
    this.part(".unfetched").hidden = !trouble;
    this.#isFetching = false;
    this.show();
    this.#fetch();
  }

  #fetchAgain() {
    this.#fetched = "";
    this.#fetch();
  }

  complain(error) {
    complain(this.part(".trouble"), error);
  }

  toggle() {
    if (player.isPlaying(this)) player.pause();
    else compare.play(this);
  }

  seek(seconds) {
    this.position = seconds;
    player.seek(this);
    this.show();
  }

  /** Selects between two times, in either order, or with none selects nothing. */
  select(...ends) {
    const [from, to] = ends.map((seconds) => Math.round(seconds * 10) / 10).sort((a, b) => a - b);
    this.span = from < to ? { from, to: Math.min(to, this.seconds) } : null;
    if (this.span) emit("span-chosen", { job: this.job.id, take: this.number, ...this.span });
    this.show();
  }

  silence() {
    compare.forget(this);
    player.release(this);
  }

  close() {
    this.#closed.abort();
    this.observer.disconnect();
    this.silence();
  }

  /** Shows what changes as it plays. */
  show() {
    const { position, seconds, span, done } = this;
    const isHeard = player.isPlaying(this);
    const time = `${clock(Math.min(position, seconds))} / ${clock(seconds)}`;
    this.element.classList.toggle("playing", isHeard);
    this.part(".play").ariaLabel = isHeard ? "Pause" : "Play";
    write(this.part(".time"), time);
    write(this.part(".stall"), !player.isStalled(this) ? "" : done ? "Loading…" : "Waiting for more music…");
    Object.assign(this.part("input"), { value: position, ariaValueText: time });
    write(this.part(".replace"), span ? `Replace ${clock(span.from, 1)} to ${clock(span.to, 1)}` : "Replace a section");
    this.part(".replace").classList.toggle("ready", Boolean(span));
    this.part(".unselect").hidden = !span;
    this.part(".draft").hidden = !this.isDraft;
    write(this.part(".download"), this.isDraft ? "Download draft" : "Download");
    write(this.part(".continue"), this.#spanFor("continue").from < seconds ? "Continue from here" : "Continue");
    this.lyrics.follow(position, player.isCurrent(this));
    this.waveform.draw(this.job.request.replace && this.job.request);
  }
}
