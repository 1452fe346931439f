// The page's one player, and the new songs that wait their turn in it.

import { emit, find, on, write } from "./dom.js";
import { probe } from "./download.js";
import { isOpen, titleOf } from "./songs.js";

/** How long the playhead stands before that is a stall, and how long an outage may be for the music to go on by itself. */
const [STALL_MS, RESUME_MS] = [400, 60_000];

const audio = find("#player");
const nowPlaying = find("#now-playing");
const otherTabs = new BroadcastChannel("m3.player");

/** The take that is in the player, and whether it came as a stream, in which the player cannot seek. */
let current, isStream;
/** The first takes of the songs that this tab submitted, until they have played. */
let awaited = [];
/** Whoever pauses wants silence, and not the next song. */
let isHeld = false;
/** Where the playhead last was, and whether it had not moved. */
let [lastTime, isStanding] = [null, false];
/** The take that an outage cut off, and when. */
let cutOff;
/** The takes that are turned down, each with its gain. */
let gains = new Map();

export const positionOf = (take) => (take === current && audio.readyState ? audio.currentTime : take.position);
export const isCurrent = (take) => take === current;
export const isPlaying = (take) => take === current && !audio.paused && !audio.error;
/** Whether it should be heard, but its audio has not come. */
export const isStalled = (take) => isPlaying(take) && isStanding;

function show() {
  nowPlaying.hidden = !current || !isPlaying(current);
  if (current) write(nowPlaying, `Pause ${current.isDraft ? "the draft " : ""}“${titleOf(current.job.request)}”`);
  emit("player");
  current?.show();
}

function load(take) {
  const previous = current;
  [current, isStream] = [take, !take.done];
  previous?.show();
  if (isStream) take.position = 0;
  audio.volume = gains.get(take) ?? 1;
  audio.src = `${take.path}/audio`;
  audio.currentTime = take.position;
}

export function play(take) {
  [isHeld, isStanding, lastTime, cutOff] = [false, false, null, null];
  awaited = awaited.filter((other) => other !== take);
  take.complain();
  if (take.done && take.position >= take.seconds - 0.05) take.position = 0;
  if (current !== take || (isStream && take.done) || audio.error) load(take);
  else if (audio.ended) audio.currentTime = take.position;
  otherTabs.postMessage("playing");
  // If the browser wants a click first, the button is there for it. Other failures come as the player's error.
  audio.play().catch(show);
}

export function setGains(given) {
  gains = given;
  audio.volume = gains.get(current) ?? 1;
}

export function pause() {
  isHeld = true;
  audio.pause();
}

export function seek(take) {
  if (current !== take) return;
  if (!isStream) audio.currentTime = take.position;
  else if (isPlaying(take)) play(take);
  // Its lyrics show only while it is in the player.
  else if (take.done) load(take);
  else release(take);
}

/** Takes a take out of the player, which frees its connection. */
export function release(take) {
  if (!take || current !== take) return;
  current = null;
  audio.removeAttribute("src");
  audio.load();
  take.show();
  show();
}

export function playInTurn(take) {
  isHeld = false;
  awaited.push(take);
  playNext();
}

/** Starts the first new song that has audio, unless something plays. */
export function playNext() {
  awaited = awaited.filter((take) => !take.isClosed && !take.job.trashed && (take.done || isOpen(take.job)));
  const next = awaited.find((take) => take.seconds > 0);
  if (next && !isHeld && !(current && isPlaying(current))) play(next);
}

// Firefox tells of no stall in a stream, so the playhead is watched.
setInterval(() => {
  const wasStanding = isStanding;
  isStanding = !audio.paused && audio.currentTime === lastTime;
  lastTime = audio.currentTime;
  if (isStanding !== wasStanding) show();
}, STALL_MS);
audio.onplay = show;
audio.onpause = () => {
  // The system's media keys pause it too.
  if (current && audio.paused && audio.readyState && !audio.ended && !audio.error) isHeld = true;
  show();
};
audio.ontimeupdate = () => {
  if (!current || !audio.readyState) return;
  current.position = audio.currentTime;
  current.show();
};
audio.onended = () => {
  if (current?.done && !isStream) current.position = current.seconds;
  show();
  playNext();
};
audio.onerror = async () => {
  const [take, wasStream] = [current, isStream];
  if (!take) return;
  const isUnreadable = !wasStream && audio.error.code !== MediaError.MEDIA_ERR_NETWORK;
  release(take);
  playNext();
  // The player does not say why, but the server does.
  const otherwise = isUnreadable
    ? new Error("This browser cannot play this take's file. Download it, or re-render it.")
    : new Error("The audio broke off. Press Play to hear it again.");
  const error = await probe(`${take.path}/audio`).then(() => otherwise, (error) => error);
  if (current === take) return;
  take.complain(error);
  if (error.status === 0 && take.done) cutOff = { take, time: Date.now() };
};
nowPlaying.onclick = pause;
// One song at a time. It also keeps paused tabs from using up the browser's six connections.
otherTabs.onmessage = () => {
  isHeld = true;
  release(current);
};
on("connected", () => {
  const { take, time } = cutOff ?? {};
  if (Date.now() - time < RESUME_MS && !take.isClosed && !isHeld) play(take);
});
on("job-shown", () => {
  playNext();
  if (!nowPlaying.hidden) show();
});
