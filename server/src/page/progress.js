// How far a job is: its place in line, and then one bar in seconds of music.

import { write } from "./dom.js";
import { clock } from "./time.js";

const STATUS = { running: "Making", done: "Ready", failed: "Failed", cancelled: "Cancelled" };
/** The stages that make no music, and so leave the bar standing. */
const ASIDES = { load: "Loading the model", prompt: "Reading the text", audition: "Trying versions", lyrics: "Syncing the lyrics" };
const ENDINGS = { one: "st", two: "nd", few: "rd", other: "th" };
const ordinals = new Intl.PluralRules("en", { type: "ordinal" });

export function statusOf({ status, position }) {
  if (status !== "queued") return STATUS[status];
  return position > 1 ? `${position}${ENDINGS[ordinals.select(position)]} in line` : "Next in line";
}

function amount({ made, composed, length, may_end_sooner }, takes) {
  const ofAll = takes > 1 ? ` in ${takes} takes` : "";
  if (length === null) return `${clock(made)} of music${ofAll}, ${clock(composed)} composed`;
  return `${clock(made)} of ${may_end_sooner ? "up to " : ""}${clock(length)}${ofAll}`;
}

function timeLeft({ length, seconds_left, may_end_sooner }) {
  if (seconds_left !== null) return `${may_end_sooner ? "up to" : "about"} ${clock(Math.ceil(seconds_left))} left`;
  return length === null ? "the song has yet to find its end" : "";
}

export function showProgress(element, { status, progress, outlook, takes }) {
  element.hidden = status !== "running";
  if (element.hidden) return;
  const aside = Object.keys(ASIDES).find((stage) => progress[stage]?.done < progress[stage]?.total);
  const words = [ASIDES[aside], outlook && amount(outlook, takes.length)].filter(Boolean).join(" · ");
  write(element.querySelector(".amount"), words || "Starting");
  write(element.querySelector(".left"), outlook && !aside ? timeLeft(outlook) : "");
  const bar = element.querySelector("progress");
  if (outlook?.length) Object.assign(bar, { max: outlook.length, value: outlook.made });
  else bar.removeAttribute("value");
}
