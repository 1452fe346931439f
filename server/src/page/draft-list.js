// The list of unsent drafts: those of other tabs, and those that were set aside.

import { button, choose, find, make, write } from "./dom.js";
import * as drafts from "./drafts.js";
import { titleOf } from "./songs.js";

const box = find("#drafts");
let shown;

export function showDrafts(current, open) {
  const others = drafts.others(current);
  const marks = others.map((draft) => draft.key + draft.mark).join();
  if (marks === shown) return;
  shown = marks;
  box.hidden = !others.length;
  write(box.querySelector("summary"), `Unsent drafts (${others.length})`);
  box.querySelector("ul").replaceChildren(...others.map((draft) => {
    const { values } = drafts.unsentLayer(draft);
    const words = values.lyrics?.split("\n").find((line) => /^\s*[^\s[]/.test(line));
    const name = [titleOf(values), words].filter(Boolean).join(" · ");
    const discard = async () => {
      if (!(await choose(`Discard the draft “${name}”?`, { discard: "Discard it" }))) return;
      drafts.discard(draft);
      dispatchEvent(new Event("storage"));
    };
    const row = make("li");
    row.append(button("open quiet", name, () => open(draft)), button("discard quiet", "Discard", discard));
    return row;
  }));
}
