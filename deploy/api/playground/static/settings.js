// The settings form, and the Tint box that belongs to it.

import { byId } from "./dom.js";

/** Emits "change". */
export class Settings extends EventTarget {
  #form = byId("settings");
  #fields = [...this.#form.elements].filter(({ name }) => name);

  constructor() {
    super();
    this.#form.addEventListener("submit", (event) => event.preventDefault());
    for (const field of this.#fields) {
      field.addEventListener("input", () => this.dispatchEvent(new Event("change")));
    }
  }

  toJSON() {
    return Object.fromEntries(this.#fields.map((field) => [field.name, field[stateOf(field)]]));
  }

  restore(saved) {
    for (const field of this.#fields) field[stateOf(field)] = saved[field.name];
  }

  /** Null if a value is out of range, which is then pointed out. An empty number is the server's. */
  read() {
    if (!this.#form.checkValidity()) {
      this.#form.showPopover();
      this.#form.reportValidity();
      return null;
    }
    const { system, temperature, maxTokens, detail } = this.toJSON();
    const number = (text) => (text === "" ? undefined : Number(text));
    return {
      system: system.trim(),
      detail,
      sampling: { temperature: number(temperature), max_completion_tokens: number(maxTokens) },
    };
  }
}

function stateOf(field) {
  return field.type === "checkbox" ? "checked" : "value";
}
