// A take's synced lyrics, which follow the playhead.

import { button, make } from "./dom.js";

export class Lyrics {
  lines = [];

  constructor(element, seek) {
    this.element = element;
    this.list = element.querySelector("ol");
    this.seek = seek;
  }

  read(lrc) {
    this.lines = [...lrc.matchAll(/^\[(\d+):([\d.]+)\](.*)$/gm)].map(([, minutes, seconds, words]) => {
      const time = 60 * minutes + Number(seconds);
      const row = make("li", { dir: "auto" });
      row.append(button("", words, () => this.seek(time)));
      return { time, row };
    });
    this.list.replaceChildren(...this.lines.map((line) => line.row));
  }

  follow(position, isShown) {
    this.element.hidden = !isShown || !this.lines.length;
    // A player may land just short of where it was sent.
    const row = this.element.hidden ? undefined : this.lines.findLast((line) => line.time <= position + 0.005)?.row;
    if (row === this.row) return;
    this.row?.removeAttribute("aria-current");
    this.row = row;
    row?.setAttribute("aria-current", "true");
    // Only the list scrolls. The page stays where the user has it.
    this.list.scrollTop = row ? row.offsetTop - (this.list.clientHeight - row.offsetHeight) / 2 : 0;
  }
}
