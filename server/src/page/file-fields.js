// The controls for a file's format, level and tags. The form has one set, and the export dialog another.

import { send, unreachable } from "./api.js";
import { fault } from "./controls.js";
import { keepCover, pictureOf } from "./covers.js";
import { fromTemplate, write } from "./dom.js";

const MAX_COVER_BYTES = 10 << 20;

const dataUrl = (blob) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(fault("cover", "The cover cannot be read. Choose it again."));
  reader.readAsDataURL(blob);
});

async function coverOfJob(job) {
  const response = await send("GET", `v1/jobs/${job}/cover`).catch((error) => {
    throw error.status === 404 ? fault("cover", "The song that had this cover is gone. Choose another.") : error;
  });
  return response.blob().catch(unreachable);
}

export class FileFields {
  /** Null, or its `name`, with the `job` that has it or its `id` in covers.js. */
  #cover = null;

  constructor(parent) {
    this.element = fromTemplate("#file-fields");
    parent.append(this.element);
    const input = this.element.querySelector("[type=file]");
    const choose = (cover) => {
      this.cover = cover;
      input.value = "";
      this.element.dispatchEvent(new Event("input", { bubbles: true }));
    };
    input.onchange = () => input.files[0] && choose(keepCover(input.files[0]));
    this.element.querySelector(".uncover").onclick = () => {
      choose(null);
      input.focus();
    };
  }

  get cover() {
    return this.#cover;
  }

  set cover(cover) {
    this.#cover = cover;
    write(this.element.querySelector(".cover-name"), cover?.name ?? "");
    this.element.querySelector(".uncover").hidden = !cover;
  }

  /** The cover as a request has it, if there is one. */
  async coverField() {
    const cover = this.#cover;
    if (!cover) return undefined;
    const picture = await (cover.job ? coverOfJob(cover.job) : pictureOf(cover));
    if (!picture) throw fault("cover", "This browser no longer has the cover. Choose it again.");
    if (picture.size > MAX_COVER_BYTES) throw fault("cover", "A cover can have 10 MB at most.");
    return dataUrl(picture);
  }
}
