// What the user asks in one turn: a text and its pictures.

import { element } from "./dom.js";
import { Picture } from "./picture.js";

export class Question {
  constructor(text, pictures) {
    Object.assign(this, { text, pictures });
  }

  static fromJSON({ text, pictures }) {
    return new Question(text, pictures.map(Picture.fromJSON));
  }

  /** Pictures come first, so a picture's index is that of its part. */
  async toMessage(detail) {
    const content = await Promise.all(this.pictures.map((picture) => picture.toPart(detail)));
    if (this.text) content.push({ type: "text", text: this.text });
    return { role: "user", content };
  }

  render() {
    return element(
      "div.question",
      element("h2.unseen", "Question"),
      element("ul.pictures", ...this.pictures.map(({ thumbnail }) => element("li", thumbnail))),
      this.text && Object.assign(element("p.prose", this.text), { dir: "auto" }),
    );
  }
}
