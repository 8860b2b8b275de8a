// A question with its answer.

import { Answer } from "./answer.js";
import { element } from "./dom.js";
import { Question } from "./question.js";

export class Turn {
  constructor(question, answer = new Answer()) {
    Object.assign(this, { question, answer });
    this.node = element("article", question.render(), answer.node);
  }

  static fromJSON({ question, answer }) {
    return new Turn(Question.fromJSON(question), Answer.fromJSON(answer));
  }

  toJSON() {
    return { question: this.question, answer: this.answer };
  }
}
