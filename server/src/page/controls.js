// Reading, filling and checking a form whose controls are named after the API's fields.

import { showBeside } from "./dom.js";
import { complain } from "./problems.js";
import { parseTime } from "./time.js";

const named = (form) => [...form.querySelectorAll("input[name], select[name], textarea[name]")];
/** What is hidden or disabled is not sent, nor is a part with a request of its own. What is only folded away is. */
const inUse = (form) => named(form).filter((control) =>
  !control.closest("[hidden]") && !control.matches(":disabled") && [null, form].includes(control.closest("[data-apart]")));
const isChoice = (control) => control.type !== "radio" || control.checked;
const valueOf = (control) => (control.type === "checkbox" ? control.checked : control.value);

export const labelOf = (control) => control.labels[0].textContent.trim().split(/\n|,| {2}/)[0].trim();

/** All that the controls hold, as it was typed. */
export const valuesOf = (form) => Object.fromEntries(named(form).filter(isChoice).map((it) => [it.name, valueOf(it)]));

export function fill(form, values) {
  for (const control of named(form)) {
    const value = values[control.name];
    if (value === undefined) continue;
    if (control.type === "checkbox") control.checked = Boolean(value);
    else if (control.type === "radio") control.checked = control.value === value;
    // Setting even the same text would clear its undo history.
    else if (control.value !== String(value)) {
      if (control.options && ![...control.options].some((it) => it.value === String(value))) {
        if (value) control.add(new Option(value, value));
        else continue;
      }
      control.value = value;
    }
  }
}

/** The fields of a request. */
export function fieldsOf(form) {
  const typed = (control) => {
    if (control.matches("[data-time]")) return parseTime(control.value);
    return control.matches("[type=number], [data-number]") ? Number(control.value) : valueOf(control);
  };
  const isGiven = (control) => (control.type === "checkbox" ? control.checked : control.value.trim());
  return Object.fromEntries(inUse(form).filter(isChoice).filter(isGiven).map((it) => [it.name, typed(it)]));
}

export const fault = (param, message) => Object.assign(new Error(message), { param });

function faultOf(control) {
  const { value, min, max, step, dataset } = control;
  if (control.required && !value.trim()) return dataset.missing;
  if ("time" in dataset && value.trim()) {
    const seconds = parseTime(value);
    if (Number.isNaN(seconds)) return `“${labelOf(control)}” must be a time, such as 75 or 1:15.`;
    if (seconds > 362) return `“${labelOf(control)}” can be 6:00 at most.`;
  }
  if (control.validity.valid) {
    const isTooLong = control.inputMode === "numeric" && BigInt(value) >= 2n ** 64n;
    return isTooLong ? `“${labelOf(control)}” is too large. Take a digit off.` : "";
  }
  const range = max ? `from ${min} to ${max}` : `from ${min || 0} up`;
  return `“${labelOf(control)}” must be a ${step === "any" ? "" : "whole "}number ${range}.`;
}

/** Throws for the first control that holds something wrong. */
export function check(form) {
  for (const control of inUse(form)) if (faultOf(control)) throw fault(control.name, faultOf(control));
  const { loudness, normalize, true_peak } = fieldsOf(form);
  if (loudness !== undefined && normalize !== undefined) throw fault("normalize", "Set “Loudness” or “Peak”, not both.");
  if (loudness === undefined && true_peak !== undefined) throw fault("loudness", "A “Ceiling” needs a “Loudness” too.");
}

/** Shows an error in `message`, by the control that it is about, even if that is folded away. */
export function pointAt(form, message, error) {
  const unnamed = [...form.querySelectorAll("[data-param]:not([hidden])")];
  complain(message, error);
  showBeside(message, [...inUse(form), ...unnamed].find((it) => (it.name ?? it.dataset.param) === error.param));
}

/** What is set in a part of a form, such as "Steps 4". */
export function changesIn(part) {
  const isSet = (it) =>
    it.options ? it.selectedIndex > 0 : it.type === "checkbox" ? it.checked : it.value.trim();
  const shown = (it) => (it.type === "checkbox" ? "" : it.selectedOptions?.[0].text ?? it.value);
  return inUse(part).filter(isSet).map((control) => `${labelOf(control)} ${shown(control)}`.trim());
}
