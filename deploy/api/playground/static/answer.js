// One answer as it streams in: its tokens, tinted, with any reasoning set apart, and its figures.

import { copyText } from "./clipboard.js";
import { button, byId, element, Figures } from "./dom.js";
import { LABELS, Meter } from "./meter.js";

const COPIED_MS = 2000;

export class Answer {
  content = ""; // what goes back to the model in later turns
  #meter = new Meter();
  #readings = {};
  #figures = new Figures(LABELS);
  #thoughts = prose();
  #reasoning = element("details.reasoning", element("summary", "Reasoning"), this.#thoughts);
  #words = prose();
  #note = element("p.note");
  #copyButton = button("button.copy", "Copy", () => this.#copy());
  node = element(
    "div.answer",
    element("h2.unseen", "Answer"),
    this.#reasoning,
    this.#words,
    this.#note,
    element("footer", this.#figures.node, this.#copyButton),
  );

  constructor() {
    Object.assign(this.#reasoning, { hidden: true, open: true });
    this.node.ariaBusy = "true";
  }

  static fromJSON({ content, thoughts, words, note, readings, isOpen }) {
    const answer = new Answer();
    const fromPair = ([text, drafted]) => tinted({ text, drafted });
    answer.content = content;
    for (const pair of thoughts) answer.#thoughts.append(fromPair(pair));
    for (const pair of words) answer.#words.append(fromPair(pair));
    answer.#reasoning.hidden = !thoughts.length;
    answer.#showReadings(readings);
    if (!isOpen) answer.end(note);
    return answer;
  }

  toJSON() {
    const toPair = (token) => [token.textContent, Number(token.matches(".drafted"))];
    return {
      content: this.content,
      thoughts: Array.from(this.#thoughts.children, toPair),
      words: Array.from(this.#words.children, toPair),
      note: this.#note.textContent,
      readings: this.#readings,
      isOpen: this.isOpen,
    };
  }

  get isOpen() {
    return this.node.ariaBusy === "true";
  }

  get hasBegun() {
    return this.#thoughts.hasChildNodes() || this.#words.hasChildNodes();
  }

  /** `maxTokens` is the user's limit, if there is one. */
  add({ choices: [choice], usage }, maxTokens) {
    const tokens = choice?.tokens ?? [];
    this.#meter.add(tokens, usage);
    this.#showReadings(this.#meter.read());
    if (!choice) return;
    this.#words.append(...tokens.map(tinted));
    if (choice.delta.reasoning_content) this.#reasoning.hidden = false;
    if (!this.content) this.#findBeginning(choice.delta.content ?? "");
    this.content += choice.delta.content ?? "";
    if (choice.finish_reason !== "length") return;
    this.#note.textContent =
      this.#meter.numTokens >= maxTokens
        ? "Cut off at Max tokens, which is in Settings."
        : "Cut off at the model’s length limit.";
  }

  end(note) {
    this.node.ariaBusy = "false";
    this.#copyButton.hidden = !this.content.trim();
    if (note) this.#note.textContent = note;
  }

  #showReadings(readings) {
    this.#readings = readings;
    this.#figures.show(readings);
  }

  #copy() {
    const outcome = copyText(this.content.trim(), this.#words) ? "Copied" : "Not copied";
    byId("announcer").textContent = this.#copyButton.textContent = outcome;
    setTimeout(() => (this.#copyButton.textContent = "Copy"), COPIED_MS);
  }

  /** Tokens are raw text, with each model's own markers. Reasoning is all before the content. */
  #findBeginning(firstContent) {
    if (!this.#reasoning.hidden) {
      this.#thoughts.append(...this.#words.children);
      const start = this.#thoughts.textContent.lastIndexOf(firstContent);
      let length = this.#thoughts.textContent.length;
      while (start >= 0 && length > start) {
        length -= this.#thoughts.lastChild.textContent.length;
        this.#words.prepend(this.#thoughts.lastChild);
      }
    }
    for (const token of this.#words.children) {
      token.textContent = token.textContent.trimStart();
      if (token.textContent) break;
    }
  }
}

function prose() {
  return Object.assign(element("p.prose"), { dir: "auto" });
}

function tinted({ text, drafted }) {
  return element(drafted ? "span.token.drafted" : "span.token", text);
}
