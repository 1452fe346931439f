// What the controls take from the server's description of its options.

import { ask } from "./api.js";

const FORMAT_NAMES = { opus: "Opus" };

export async function readLimits() {
  const { components, paths } = await ask("GET", "openapi.json");
  const caption = paths["/v1/caption"].post.requestBody.content["application/json"].schema;
  const options = { ...caption.properties, ...components.schemas.Submission.properties };
  for (const input of document.querySelectorAll("input[type=number][name]")) {
    const { minimum = "", maximum = "", default: usual = "" } = options[input.name] ?? {};
    Object.assign(input, { min: minimum, max: maximum, placeholder: input.placeholder || usual });
  }
  for (const select of document.querySelectorAll("select[name=format]")) {
    const has = (format) => [...select.options].some((option) => option.value === format);
    // Bare samples are no use here.
    const others = options.format.enum.filter((format) => format && format !== "pcm" && !has(format));
    select.append(...others.map((format) => new Option(FORMAT_NAMES[format] ?? format.toUpperCase(), format)));
  }
}
