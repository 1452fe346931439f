// Two takes side by side: switching between them keeps the place in the music, and neither wins by being louder.

import { ask } from "./api.js";
import { button, emit, find, on, write } from "./dom.js";
import * as player from "./player.js";
import { titleOf } from "./songs.js";

const bar = find("#compare");
/** None, the one that waits for another, or both. */
let takes = [];

export const sideOf = (take) => "AB"[takes.indexOf(take)];
export const awaitsAnother = () => takes.length === 1;

function show() {
  bar.querySelectorAll(".side").forEach((side, index) => (side.ariaPressed = String(player.isPlaying(takes[index]))));
}

function set(chosen, gains = [], said = "Choose Compare on another take.") {
  takes = chosen;
  player.setGains(new Map(gains.map((gain, index) => [takes[index], gain])));
  bar.hidden = !takes.length;
  write(bar.querySelector("p"), said);
  bar.querySelector("div").replaceChildren(...takes.map((take) =>
    button("side chip", `${sideOf(take)}: take ${take.number} of “${titleOf(take.job.request)}”`, () => play(take))));
  show();
  emit("compared");
}

/** Plays any take. One of the two begins where the other is. */
export function play(take) {
  const other = takes.includes(take) && takes.find((it) => it !== take && player.isCurrent(it));
  if (other) take.seek(Math.min(player.positionOf(other), take.seconds));
  player.play(take);
}

/** Makes a take one of the two, or ends the comparison if it is. */
export async function choose(take) {
  if (takes.includes(take)) return set([]);
  if (!takes.length) return set([take]);
  const [before, pair] = [takes, [takes[0], take]];
  const levels = await Promise.all(pair.map(async ({ path }) => (await ask("GET", `${path}/loudness`)).lufs));
  if (takes !== before) return;
  if (levels.includes(null)) return set(pair, [], "One is too short or too quiet for their loudness to be matched.");
  const gaps = levels.map((level) => level - Math.min(...levels));
  const louder = `${gaps[0] ? "A" : "B"} is turned down by ${Math.max(...gaps).toFixed(1)} dB, to equal loudness.`;
  set(pair, gaps.map((gap) => 10 ** (-gap / 20)), Math.max(...gaps) < 0.05 ? "They are equally loud." : louder);
}

export function forget(take) {
  if (takes.includes(take)) set([]);
}

bar.querySelector(".quiet").onclick = () => set([]);
on("player", show);
