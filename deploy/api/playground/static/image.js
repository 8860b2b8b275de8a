// An image that the user brought, or a PDF or a clip, which the model also sees as images. The server
// decides what it can read, so any file is sent as it is.

import { element } from "./dom.js";
import { loadFile, randomId } from "./image-store.js";

const MOST_MEGABYTES = 256; // far above the server's limit, and below what would crash a tab

export class ImageError extends Error {
  constructor(image, cause) {
    super(`${image.name} cannot be used: ${cause}`);
    this.image = image;
  }
}

export class AttachedImage {
  #fault = null; // why `file` is null
  #mark = element("span.mark");
  #dataUrl;
  thumbnail = element("div.thumbnail", element("img"), this.#mark);

  /** `file` is a promise of a Blob, or of null if there is none to send. */
  constructor({ id, name }, file) {
    Object.assign(this, { id, name, file });
    this.#showPreview();
  }

  static fromFile(file) {
    const isTooLarge = file.size > MOST_MEGABYTES * 1e6;
    const identity = { id: randomId(), name: file.name || "image" };
    const image = new AttachedImage(identity, isTooLarge ? Promise.resolve(null) : copyOf(file));
    image.#fault = isTooLarge
      ? `it is larger than ${MOST_MEGABYTES} MB`
      : "the browser cannot read it";
    return image;
  }

  static fromJSON(identity) {
    const image = new AttachedImage(identity, loadFile(identity.id));
    image.#fault = "the browser no longer has its file";
    return image;
  }

  toJSON() {
    return { id: this.id, name: this.name };
  }

  markUnusable() {
    this.#mark.textContent = "Unusable";
  }

  async toPart(detail) {
    const file = await this.file;
    if (!file) throw new ImageError(this, this.#fault);
    if (!file.size) throw new ImageError(this, "it is empty");
    this.#dataUrl ??= await toDataUrl(file);
    const url = this.#dataUrl;
    if (file.type.startsWith("video/")) return { type: "video_url", video_url: { url, detail } };
    if (file.type === "application/pdf") return { type: "file", file: { file_data: url, detail } };
    return { type: "image_url", image_url: { url, detail } };
  }

  /** The file's name stands in for a format that the browser cannot show. */
  async #showPreview() {
    const img = this.thumbnail.firstChild;
    const showName = () => img.replaceWith(element("span.nameplate", this.name));
    const file = await this.file;
    this.thumbnail.title = this.name;
    if (!file) {
      showName();
      this.markUnusable();
      return;
    }
    const url = URL.createObjectURL(file);
    for (const type of ["load", "error"]) img.addEventListener(type, () => URL.revokeObjectURL(url));
    img.addEventListener("error", showName);
    Object.assign(img, { src: url, alt: this.name });
  }
}

/** A `File` can no longer be read once it is changed or deleted on disk. */
function copyOf(file) {
  return file.arrayBuffer().then(
    (bytes) => new Blob([bytes], { type: file.type }),
    () => null,
  );
}

function toDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
