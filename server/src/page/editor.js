// Help with writing: section tags, and the count of tokens.

import { ask } from "./api.js";
import { button, find, on, write } from "./dom.js";
import { plainly } from "./problems.js";

const SECTIONS = ["intro", "verse", "pre-chorus", "chorus", "bridge", "solo", "outro"];
const MAX_TOKENS = "5,000";

const { caption, lyrics, instrumental, literal_lyrics } = find("#song").elements;
const tokens = find("#tokens");
let timer, counted;

/** Puts lines before the cursor's line if it is at its start, and else after it. Undo takes them back. */
function insertLines(area, text) {
  const { value, selectionEnd } = area;
  const isAtStart = selectionEnd === 0 || value[selectionEnd - 1] === "\n";
  const at = isAtStart ? selectionEnd : `${value}\n`.indexOf("\n", selectionEnd);
  // In the middle of the text, the line break that follows ends the new line.
  const lines = isAtStart ? text : `\n${at < value.length ? text.replace(/\n$/, "") : text}`;
  area.focus();
  area.setSelectionRange(at, at);
  // Only this old command adds to the browser's undo history.
  if (document.execCommand("insertText", false, lines)) return;
  area.setRangeText(lines, at, at, "end");
  area.dispatchEvent(new Event("input", { bubbles: true }));
}

async function count(words) {
  const own = timer;
  let [text, isOver] = ["", false];
  try {
    const prompt = await ask("POST", "v1/prompt", words);
    text = [`${prompt.tokens.toLocaleString("en")} of ${MAX_TOKENS} tokens`, ...prompt.notices.map(plainly)].join("\n");
  } catch (error) {
    // Any other failure says nothing about the text.
    if (error.status === 400 || error.status === 413) [text, isOver] = [plainly(error.message), true];
  }
  if (own !== timer) return;
  write(tokens, text);
  tokens.classList.toggle("over", isOver);
}

/** Counts once the typing pauses. */
export function countTokens() {
  const words = {
    caption: caption.value.trim() ? caption.value : ".",
    lyrics: instrumental.checked ? "" : lyrics.value,
    literal_lyrics: literal_lyrics.checked,
  };
  if (counted === JSON.stringify(words)) return;
  counted = JSON.stringify(words);
  clearTimeout(timer);
  timer = words.lyrics.trim() ? setTimeout(count, 250, words) : write(tokens, "");
}

on("connected", () => {
  counted = null;
  countTokens();
});
find("#sections").append(...SECTIONS.map((name) => button("quiet", name, () => insertLines(lyrics, `[${name}]\n`))));
