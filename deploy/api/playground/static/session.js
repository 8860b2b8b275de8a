// Saves the state of the page's parts as it changes, and restores it after a reload.

import { byId, setText } from "./dom.js";
import { forgetKey } from "./key.js";
import { eraseImages, onLeaseEnded, storeImages } from "./image-store.js";
import { readItem, writeItem } from "./tab-storage.js";

export class Session {
  #parts;
  #imageIds = null; // as last stored, so that typing does not touch the image store
  #unsaved = new Set(); // the names of what the browser refused to store

  /** `parts` by name. Each has `toJSON` and `restore`, emits "change", and may have `images`. */
  constructor(parts) {
    this.#parts = new Map(Object.entries(parts));
    for (const [name, part] of this.#parts) {
      const saved = readItem(name);
      if (saved) part.restore(saved);
      part.addEventListener("change", () => this.#save(name));
    }
    // An answer under way emits no change for each token, so it is saved as the page goes away.
    const saveAll = () => this.#saveAll();
    document.addEventListener("visibilitychange", saveAll);
    addEventListener("pagehide", saveAll);
    onLeaseEnded(saveAll);
    saveAll();
  }

  /** Deletes all that is stored, and reloads the page. */
  async erase() {
    for (const name of this.#parts.keys()) writeItem(name, null);
    this.#parts.clear();
    forgetKey();
    await eraseImages().finally(() => location.reload());
  }

  #saveAll() {
    this.#imageIds = null;
    for (const name of this.#parts.keys()) this.#save(name);
  }

  #save(name) {
    if (!this.#parts.has(name)) return; // it has been erased
    this.#report(name, writeItem(name, this.#parts.get(name)));
    const images = [...this.#parts.values()].flatMap((part) => part.images ?? []);
    const ids = images.map(({ id }) => id).join();
    if (ids === this.#imageIds) return;
    this.#imageIds = ids;
    storeImages(images).then(
      () => this.#report("images", true),
      () => this.#report("images", !images.length),
    );
  }

  #report(name, isSaved) {
    if (isSaved) this.#unsaved.delete(name);
    else this.#unsaved.add(name);
    const names = new Intl.ListFormat("en-GB").format(this.#unsaved);
    const warning = `The browser’s storage is full or blocked, so a reload may lose the ${names}.`;
    setText(byId("unsaved"), names && warning);
  }
}
