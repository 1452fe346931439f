// A take's waveform. A click or the arrow keys seek, and a drag or the keys I and O select a span.

import { FRAME_RATE } from "./time.js";

const [BAR, GAP] = [2, 1.5];
/** The pixels that a press must move to be a drag. */
const DRAG = 6;
const ARROWS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

export class Waveform {
  levels = new Uint8Array();

  /** `take` has `seconds`, `extent`, `position`, `span` and `done`, and is told to `seek` and `select`. */
  constructor(element, take) {
    this.take = take;
    this.element = element;
    const slider = element.querySelector("input");
    slider.oninput = () => take.seek(slider.valueAsNumber);
    slider.onkeydown = (event) => this.#press(event);
    element.onpointerdown = (event) => {
      if (!take.done || event.button) return;
      this.#drag(event);
    };
    // Or the press would take the focus away again.
    element.onmousedown = (event) => event.preventDefault();
  }

  #timeAt({ clientX }) {
    const { left, width } = this.element.getBoundingClientRect();
    return Math.min(1, Math.max(0, (clientX - left) / width)) * this.take.seconds;
  }

  #drag(start) {
    const { element, take } = this;
    const [anchor, before] = [this.#timeAt(start), take.span];
    let isDrag = false;
    element.setPointerCapture(start.pointerId);
    element.onpointermove = (event) => {
      isDrag ||= Math.abs(event.clientX - start.clientX) > DRAG;
      if (isDrag) take.select(anchor, this.#timeAt(event));
    };
    element.onpointerup = element.onpointercancel = (event) => {
      element.onpointermove = element.onpointerup = element.onpointercancel = null;
      // A finger that scrolls the page has chosen nothing.
      if (event.type === "pointercancel") return take.select(before?.from, before?.to);
      element.querySelector("input").focus({ preventScroll: true });
      take.seek(take.span && isDrag ? take.span.from : anchor);
    };
  }

  #press(event) {
    const { take } = this;
    const { position, span, seconds } = take;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (key in ARROWS) take.seek(Math.min(seconds, Math.max(0, position + ARROWS[key] * (event.shiftKey ? 0.1 : 1))));
    else if (key === "i") take.select(position, span?.to > position ? span.to : seconds);
    else if (key === "o") take.select(span?.from < position ? span.from : 0, position);
    else if (key === "Escape") take.select();
    else if (key === " ") take.toggle();
    else return;
    event.preventDefault();
  }

  /** `changed` is the span that an edit drew anew, if any. */
  draw(changed) {
    const { extent, position, span } = this.take;
    const canvas = this.element.querySelector("canvas");
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    const [played, ahead, missing] = ["--accent", "--wave", "--line"].map((name) => style.getPropertyValue(name));
    const x = (seconds) => (Math.min(seconds, extent) / extent) * width;
    pen.fillStyle = played;
    if (changed) pen.fillRect(x(changed.from), height - 2, x(changed.to) - x(changed.from), 2);
    if (span) {
      for (const edge of [span.from, span.to]) pen.fillRect(Math.min(x(edge), width - 1.5), 0, 1.5, height);
      pen.globalAlpha = 0.2;
      pen.fillRect(x(span.from), 0, x(span.to) - x(span.from), height);
      pen.globalAlpha = 1;
    }
    const [bars, loudest] = [Math.floor(width / (BAR + GAP)), Math.max(32, ...this.levels)];
    const levelsInBar = Math.floor(extent * FRAME_RATE) / bars;
    for (let bar = 0; bar < bars; bar++) {
      const levels = this.levels.subarray(Math.floor(bar * levelsInBar), Math.ceil((bar + 1) * levelsInBar));
      const size = Math.max(2, (height - 8) * (Math.max(0, ...levels) / loudest) ** 2);
      pen.fillStyle = !levels.length ? missing : bar / bars < position / extent ? played : ahead;
      pen.fillRect((bar * width) / bars, (height - size) / 2, BAR, size);
    }
  }
}
