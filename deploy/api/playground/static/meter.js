// Works out an answer's figures from its tokens, and from when they reached the browser.

export const LABELS = {
  speed: "Tokens per second",
  firstToken: "First token",
  acceptanceLength: "Acceptance length",
  accepted: "Drafts accepted",
  cached: "Prompt cached",
};

export class Meter {
  #sentAt = performance.now();
  #first; // these two are { at, numTokens }, since tokens arrive several at a time
  #last;
  #numSteps = 0; // after the first token's
  #isStepOpen = false;
  #usage;

  get numTokens() {
    return this.#last?.numTokens ?? 0;
  }

  add(tokens, usage) {
    this.#usage = usage ?? this.#usage;
    if (!tokens.length) return;
    for (const token of tokens.slice(this.#first ? 0 : 1)) {
      if (!this.#isStepOpen) this.#numSteps++;
      this.#isStepOpen = token.drafted;
    }
    this.#last = { at: performance.now(), numTokens: this.numTokens + tokens.length };
    this.#first ??= this.#last;
  }

  /** As text, by the names in `LABELS`. Null for what cannot be known yet. */
  read() {
    if (!this.#first) return {};
    const seconds = (this.#last.at - this.#first.at) / 1000;
    const speed = (this.numTokens - this.#first.numTokens) / seconds;
    return {
      speed: seconds > 0.02 ? speed.toFixed(speed < 10 ? 1 : 0) : null,
      firstToken: `${((this.#first.at - this.#sentAt) / 1000).toFixed(2)} s`,
      acceptanceLength: this.#numSteps ? ((this.numTokens - 1) / this.#numSteps).toFixed(2) : null,
      ...(this.#usage && readUsage(this.#usage)),
    };
  }
}

function readUsage(usage) {
  const accepted = usage.completion_tokens_details.accepted_prediction_tokens;
  const rejected = usage.completion_tokens_details.rejected_prediction_tokens;
  return {
    accepted: outOf(accepted, accepted + rejected),
    cached: outOf(usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens),
  };
}

export function outOf(part, whole) {
  return whole ? `${part.toLocaleString("en")} of ${whole.toLocaleString("en")}` : null;
}
