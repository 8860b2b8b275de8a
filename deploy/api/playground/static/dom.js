// Builds elements. A string always becomes a text node, so nothing from outside turns into markup.

export const byId = (id) => document.getElementById(id);

/** `element("p.note", "Hello")`. Children that are null, undefined or false are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

export function button(selector, label, onClick) {
  const made = element(selector, label);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

/** Leaves equal text alone: a screen reader would say it again, and a selection would be lost. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Labelled values. `labels` maps a name to its label, and `show` takes values by those names. */
export class Figures {
  node = element("dl.figures");
  #values = new Map();

  constructor(labels) {
    for (const [name, label] of Object.entries(labels)) {
      this.#values.set(name, element("dd", "–"));
      this.node.append(element("div", element("dt", label), this.#values.get(name)));
    }
  }

  show(values) {
    for (const [name, cell] of this.#values) setText(cell, String(values[name] ?? "–"));
  }
}
