// Puts the page's parts together.

import { connect } from "./connection.js";
import { find, ignoreRepeats, make } from "./dom.js";
import { offer } from "./form.js";
import { reload, remove, show } from "./library.js";
import { readLimits } from "./limits.js";

async function model(about) {
  await readLimits();
  offer(about);
  const parts = (about.notice ?? "").split("`");
  find("#notice").replaceChildren(...parts.map((text, index) => (index % 2 ? make("code", { textContent: text }) : text)));
  find("#notice").hidden = !about.notice;
}

ignoreRepeats();
connect({ model, reload, job: show, deleted: remove });
