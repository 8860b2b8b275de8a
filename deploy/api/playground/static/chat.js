// The conversation: sends each question with all that came before, and shows what comes back.

import { KeyError, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { explain, findRefusedPart } from "./explain.js";
import { askForKey } from "./key.js";
import { ImageError } from "./image.js";
import { Scroller } from "./scroller.js";
import { Turn } from "./turn.js";

/** Emits "send" as a request begins, and "change" for all but an answer's later tokens. */
export class Chat extends EventTarget {
  #turns = [];
  #cleared = []; // the turns that Undo brings back, until the new chat has an answer
  #running = null; // the AbortController of the request under way
  #scroller = new Scroller(byId("scroller"), byId("turns"));
  #composer;
  #settings;

  constructor(composer, settings) {
    super();
    this.#composer = composer;
    this.#settings = settings;
    composer.addEventListener("send", () => this.#send());
    composer.addEventListener("stop", () => this.#stop());
    composer.addEventListener("remove", () => byId("error").replaceChildren());
  }

  get isAnswering() {
    return this.#running !== null;
  }

  get images() {
    return [...this.#turns, ...this.#cleared].flatMap(({ question }) => question.images);
  }

  toJSON() {
    return { turns: this.#turns, cleared: this.#cleared };
  }

  restore({ turns, cleared }) {
    this.#cleared = cleared.map(Turn.fromJSON);
    this.#show(turns.map(Turn.fromJSON));
    if (this.#turns.at(-1)?.answer.isOpen) this.#breakOff("Stopped when the page was left.");
  }

  clear() {
    this.#stop();
    if (this.#turns.length) this.#cleared = this.#turns;
    this.#show([]);
    this.#composer.focus();
  }

  undoClear() {
    this.#show(this.#cleared.splice(0));
    this.#composer.focus();
  }

  async #send() {
    const settings = this.#settings.read();
    if (!settings) return;
    const turn = new Turn(this.#composer.take());
    const { signal } = (this.#running = new AbortController());
    this.#composer.isAnswering = true;
    this.#show([...this.#turns, turn]);
    this.dispatchEvent(new Event("send"));
    try {
      const messages = await toMessages(this.#turns, settings);
      for await (const chunk of streamChat({ messages, ...settings.sampling }, signal)) {
        signal.throwIfAborted(); // chunks that had already arrived are still yielded
        turn.answer.add(chunk, settings.sampling.max_completion_tokens);
      }
      signal.throwIfAborted();
      this.#finish();
      byId("announcer").textContent = turn.answer.content;
    } catch (error) {
      if (!signal.aborted) this.#fail(blameImage(error, this.#turns, settings));
    }
  }

  #stop() {
    if (!this.isAnswering) return;
    this.#running.abort();
    this.#breakOff("Stopped.");
    byId("announcer").textContent = "Stopped.";
  }

  #fail(error) {
    const { question, answer } = this.#turns.at(-1);
    this.#breakOff("Broken off.");
    if (error instanceof KeyError) return askForKey();
    let reason = explain(error);
    if (error instanceof ImageError) {
      error.image.markUnusable();
      const isRemovable = question.images.includes(error.image);
      reason += isRemovable ? ". Remove it to go on" : ". Start a New chat to go on without it";
    }
    const outcome = answer.hasBegun ? "The answer broke off" : "No answer";
    byId("error").replaceChildren(element("strong", `${outcome}: `), `${reason}.`);
  }

  /** An answer that has begun stays, with the note. Else its question goes back to the composer. */
  #breakOff(note) {
    const { question, answer } = this.#turns.at(-1);
    if (answer.hasBegun) return this.#finish(note);
    this.#setIdle();
    this.#composer.putBack(question);
    this.#show(this.#turns.slice(0, -1));
  }

  #finish(note) {
    this.#setIdle();
    this.#turns.at(-1).answer.end(note);
    this.#cleared = [];
    this.dispatchEvent(new Event("change"));
  }

  #setIdle() {
    this.#running = null;
    this.#composer.isAnswering = false;
  }

  #show(turns) {
    for (const turn of this.#turns) if (!turns.includes(turn)) turn.node.remove();
    for (const turn of turns) if (!turn.node.isConnected) byId("turns").append(turn.node);
    this.#turns = turns;
    byId("cleared").hidden = turns.length > 0 || !this.#cleared.length;
    byId("error").replaceChildren();
    this.#scroller.follow();
    this.dispatchEvent(new Event("change"));
  }
}

async function toMessages(turns, { system, detail }) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { question, answer } of turns) {
    messages.push(await question.toMessage(detail));
    if (!answer.isOpen) messages.push({ role: "assistant", content: answer.content });
  }
  return messages;
}

/** A `ImageError` if the server refused one of the messages' images, else the error as it is. */
function blameImage(error, turns, { system }) {
  const refused = findRefusedPart(error);
  if (!refused) return error;
  const turn = turns[(refused.messageIndex - (system ? 1 : 0)) / 2];
  return new ImageError(turn.question.images[refused.partIndex], refused.cause);
}
