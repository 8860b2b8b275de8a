// The question being written: its text and images, and the controls that send and stop it.

import { button, byId, element } from "./dom.js";
import { onDrop, onPaste, onPick } from "./file-sources.js";
import { AttachedImage } from "./image.js";
import { Question } from "./question.js";

/** Emits "send", "stop", "change", and "remove" when the user removes an image. */
export class Composer extends EventTarget {
  images = [];
  #text = byId("text");
  #isAnswering = false;

  constructor() {
    super();
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      const isEmpty = !this.#text.value.trim() && !this.images.length;
      this.focus();
      if (!this.#isAnswering && !isEmpty) this.#emit("send");
    });
    byId("stop").addEventListener("click", () => this.#emit("stop"));
    this.#text.addEventListener("keydown", (event) => {
      if (!meansSend(event)) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    });
    this.#text.addEventListener("input", () => this.#emit("change"));
    document.addEventListener("keydown", (event) => {
      if (meansStop(event)) this.#emit("stop");
      else if (isStrayTyping(event)) this.#text.focus();
    });
    for (const listen of [onPick, onPaste, onDrop]) listen((files) => this.#add(files));
  }

  /** Stop is a button of its own, so that a second click on Send cannot reach it. */
  set isAnswering(value) {
    if (document.activeElement === byId("stop")) this.focus();
    this.#isAnswering = value;
    byId("send").ariaDisabled = String(value);
    byId("stop").hidden = !value;
  }

  toJSON() {
    return new Question(this.#text.value, this.images);
  }

  restore(saved) {
    this.putBack(Question.fromJSON(saved));
  }

  /** Empties the composer, and returns the question that it held. */
  take() {
    const question = new Question(this.#text.value.trim(), this.images);
    this.#text.value = "";
    this.#show([]);
    return question;
  }

  /** The question goes ahead of whatever has been written since. */
  putBack({ text, images }) {
    this.#text.value = [text, this.#text.value].filter(Boolean).join("\n");
    this.#show([...images, ...this.images]);
  }

  /** Not on a touch screen, where the keyboard would open over the conversation. */
  focus() {
    if (!matchMedia("(pointer: coarse)").matches) this.#text.focus();
  }

  #add(files) {
    this.#show([...this.images, ...[...files].map(AttachedImage.fromFile)]);
    this.#text.focus();
  }

  #show(images) {
    this.images = images;
    byId("tray").replaceChildren(...images.map((image) => this.#removable(image)));
    this.#emit("change");
  }

  #removable(image) {
    const remove = button("button.remove", "×", ({ detail: numClicks }) => {
      if (numClicks > 1) return; // the first click moved the next image under the pointer
      this.#show(this.images.filter((other) => other !== image));
      this.#emit("remove");
      this.focus();
    });
    remove.ariaLabel = `Remove ${image.name}`;
    return element("li", image.thumbnail, remove);
  }

  #emit(type) {
    this.dispatchEvent(new Event(type));
  }
}

function meansSend({ key, shiftKey, isComposing, keyCode }) {
  // Safari marks the Enter that ends an input method's word only by its key code.
  return key === "Enter" && !shiftKey && !isComposing && keyCode !== 229;
}

/** While Settings is open, Escape only closes it. */
function meansStop({ key, isComposing }) {
  return key === "Escape" && !isComposing && !document.querySelector(":popover-open");
}

/** A character typed outside any field. A space is not one, since it presses and scrolls. */
function isStrayTyping({ key, ctrlKey, metaKey, target }) {
  const isField = target.matches("textarea, select, input:not([type=checkbox])");
  return /^\S$/u.test(key) && !ctrlKey && !metaKey && !isField;
}
