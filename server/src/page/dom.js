// Small helpers for building the page. Users' text only ever goes into `textContent` and `value`.

export const find = (selector) => document.querySelector(selector);
export const fromTemplate = (id) => find(id).content.firstElementChild.cloneNode(true);
export const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const button = (className, textContent, onclick) =>
  make("button", { type: "button", className, textContent, onclick });

/** Leaves equal text alone, so that it stays selected, and a screen reader does not repeat it. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const bus = new EventTarget();
/** News between parts of the page that do not know each other. */
export const emit = (name, detail) => bus.dispatchEvent(new CustomEvent(name, { detail }));
export const on = (name, listener, signal) => bus.addEventListener(name, (event) => listener(event.detail), { signal });

/** Asks a question. Gives the key of the answer that was chosen, or "" for none. */
export function choose(question, answers) {
  const dialog = find("#question");
  dialog.querySelector("p").textContent = question;
  const choices = Object.entries({ ...answers, "": "Cancel" }).map(([value, textContent]) =>
    make("button", { className: "chip", value, textContent, autofocus: !value }));
  dialog.querySelector(".answers").replaceChildren(...choices);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

const homes = new WeakMap();

/** Brings an error's message into view, under the control that it is about, or with none in its usual place. */
export function showBeside(message, control) {
  if (!homes.has(message)) {
    homes.set(message, new Comment());
    message.before(homes.get(message));
  }
  control?.closest("details")?.setAttribute("open", "");
  (control?.closest("label, .editor") ?? control ?? homes.get(message)).after(message);
  control?.focus({ preventScroll: true });
  message.scrollIntoView({ block: control ? "center" : "nearest" });
}

/** A double click's second half, or a held Enter, would act again, or on whatever has moved under the pointer. */
export function ignoreRepeats() {
  const stop = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  const acts = (event) => event.target.closest?.("button:not(.play, .favourite, .side), a");
  addEventListener("click", (event) => event.detail > 1 && acts(event) && stop(event), true);
  addEventListener("keydown", (event) => {
    const breaksLine = event.target.matches?.("textarea") && !event.ctrlKey && !event.metaKey;
    if (event.repeat && event.key === "Enter" && !breaksLine) stop(event);
  }, true);
}
