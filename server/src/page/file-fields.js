// The controls for a file's format, level and tags. The form has one set, and the export dialog another.

import { send, unreachable } from "./api.js";
import { fault } from "./controls.js";
import { fromTemplate, write } from "./dom.js";
import { ofTab } from "./storage.js";

const MAX_COVER_BYTES = 10 << 20;
/** A larger picture would leave the tab's storage no room for the text. */
const MAX_STORED_LETTERS = 2e6;

const dataUrl = (blob) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result);
  reader.onerror = () => reject(fault("cover", "The cover cannot be read. Choose it again."));
  reader.readAsDataURL(blob);
});

export class FileFields {
  /** Null, or its `name`, with the `job` that has it unless it is a file of the user's. */
  #cover = null;
  #file;

  /** With a `storageKey`, a chosen picture lasts through a reload. */
  constructor(parent, storageKey) {
    this.element = fromTemplate("#file-fields");
    this.storageKey = storageKey;
    parent.append(this.element);
    const input = this.element.querySelector("[type=file]");
    const choose = (file) => {
      this.#file = file;
      this.cover = file ? { name: file.name } : null;
      input.value = "";
      this.#store();
      this.element.dispatchEvent(new Event("input", { bubbles: true }));
    };
    input.onchange = () => input.files[0] && choose(input.files[0]);
    this.element.querySelector(".uncover").onclick = () => {
      choose(null);
      input.focus();
    };
  }

  async #store() {
    if (!this.storageKey) return;
    ofTab.remove(this.storageKey);
    const file = this.#file;
    const url = file?.size < MAX_STORED_LETTERS * 0.75 && (await dataUrl(file).catch(() => null));
    if (url && file === this.#file) ofTab.set(this.storageKey, { name: file.name, url });
  }

  get cover() {
    return this.#cover;
  }

  set cover(cover) {
    const stored = this.storageKey && ofTab.get(this.storageKey);
    const isAtHand = cover?.job || [this.#file?.name, stored?.name].includes(cover?.name);
    this.#cover = cover && isAtHand ? cover : null;
    const name = !cover ? "" : isAtHand ? cover.name : `Choose ${cover.name} again`;
    write(this.element.querySelector(".cover-name"), name);
    this.element.querySelector(".uncover").hidden = !this.#cover;
  }

  /** The cover as a request has it, if there is one. */
  async coverField() {
    if (!this.#cover) return undefined;
    if (this.#cover.job) {
      const gone = (error) => {
        throw error.status === 404 ? fault("cover", "The song that had this cover is gone. Choose another.") : error;
      };
      const response = await send("GET", `v1/jobs/${this.#cover.job}/cover`).catch(gone);
      return dataUrl(await response.blob().catch(unreachable));
    }
    if (this.#file?.name !== this.#cover.name) return ofTab.get(this.storageKey).url;
    if (this.#file.size > MAX_COVER_BYTES) throw fault("cover", "A cover can have 10 MB at most.");
    return dataUrl(this.#file);
  }
}
