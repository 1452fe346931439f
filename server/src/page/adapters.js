// The form's adapters, each with a strength in the language model and one in the DiT.

import { find, fromTemplate } from "./dom.js";
import { fault } from "./controls.js";

const MOST = 8;
const box = find("#adapters");
const [list, picker] = ["ul", "select"].map((tag) => box.querySelector(tag));
let offered = [];

const changed = () => box.dispatchEvent(new Event("input", { bubbles: true }));
const strengths = (row) => [...row.querySelectorAll("input")];

function refresh() {
  const used = [...list.children].map((row) => row.dataset.name);
  const unused = offered.filter((name) => !used.includes(name));
  picker.replaceChildren(new Option("Add an adapter…", ""), ...unused.map((name) => new Option(name, name)));
  picker.hidden = !unused.length || used.length >= MOST;
  box.hidden = !offered.length && !used.length;
}

function addRow(text) {
  const [, name, ...values] = text.match(/^(.*):([^:]*):([^:]*)$/s);
  const row = fromTemplate("#adapter");
  row.dataset.name = row.querySelector(".name").textContent = name;
  row.setAttribute("aria-label", name);
  strengths(row).forEach((input, index) => (input.value = values[index]));
  row.querySelector("button").onclick = () => {
    row.remove();
    refresh();
    picker.focus();
    changed();
  };
  list.append(row);
  return row;
}

export function offerAdapters(names) {
  if (String(names) === String(offered)) return;
  offered = names;
  refresh();
}

/** Each as `NAME:LM:DIT`. */
export const adapters = () =>
  [...list.children].map((row) => [row.dataset.name, ...strengths(row).map((input) => input.value)].join(":"));

export function setAdapters(texts) {
  list.replaceChildren();
  texts.forEach(addRow);
  refresh();
}

export function checkAdapters() {
  const wrong = [...list.querySelectorAll("input")].find((input) => !input.validity.valid);
  wrong?.focus();
  if (wrong) throw fault("lora", "An adapter's strength must be a number from -100 to 100.");
}

picker.onchange = () => {
  if (!picker.value) return;
  const row = addRow(`${picker.value}:1:1`);
  refresh();
  strengths(row)[0].focus();
  changed();
};
