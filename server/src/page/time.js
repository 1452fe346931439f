// Times in a song, as people write them.

/** Frames, and levels of the waveform, in a second. */
export const FRAME_RATE = 25;

/** `1:15`, or with decimals `1:15.5`. It rounds, as a song of 10 s is a few samples short of that. */
export function clock(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const rest = Number((rounded % 60).toFixed(decimals));
  return `${Math.floor(rounded / 60)}:${rest < 10 ? "0" : ""}${rest}`;
}

/** The seconds in `75.5` or `1:15.5`, or NaN. `1:5` could be 1:05 or 1:50, so it is neither. */
export function parseTime(text) {
  const [, minutes, seconds] = text.trim().match(/^(?:(\d+):(?=[0-5]\d(?!\d)))?(\d+(?:\.\d+)?|\.\d+)$/) ?? [];
  return Number((60 * (minutes ?? 0) + Number(seconds)).toFixed(6));
}
