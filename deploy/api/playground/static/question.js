// What the user asks in one turn: a text and its images.

import { element } from "./dom.js";
import { AttachedImage } from "./image.js";

export class Question {
  constructor(text, images) {
    Object.assign(this, { text, images });
  }

  static fromJSON({ text, images }) {
    return new Question(text, images.map(AttachedImage.fromJSON));
  }

  /** Images come first, so an image's index is that of its part. */
  async toMessage(detail) {
    const content = await Promise.all(this.images.map((image) => image.toPart(detail)));
    if (this.text) content.push({ type: "text", text: this.text });
    return { role: "user", content };
  }

  render() {
    return element(
      "div.question",
      element("h2.unseen", "Question"),
      element("ul.images", ...this.images.map(({ thumbnail }) => element("li", thumbnail))),
      this.text && Object.assign(element("p.prose", this.text), { dir: "auto" }),
    );
  }
}
