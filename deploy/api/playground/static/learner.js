// The learner's card: what it is doing, any fault, and its promotions.

import { byId, element, Figures, setText } from "./dom.js";
import { describe, formatGain } from "./promotion.js";

const DUTIES = {
  Training: "Trains the drafter on recent requests.",
  Waiting: "Will train the drafter when a replica is idle.",
  Resting: "Will train the drafter as new requests come.",
  Fault: "Requests are answered as usual.",
};

/** The replicas share one learner, but some may have older news of it. Null if there is none. */
export function findLearner(replicas) {
  const reports = replicas.map(({ learner }) => learner).filter(Boolean);
  if (!reports.length) return null;
  const newest = reports.reduce((a, b) => (b.version > a.version ? b : a));
  return { ...newest, error: reports.find(({ error }) => error)?.error };
}

export class LearnerCard {
  #figures = new Figures({ version: "Promoted", rejected: "Turned down", held: "Requests held" });
  #promotions = null; // as last drawn

  constructor() {
    byId("promotions").before(this.#figures.node);
  }

  show(replicas, learner) {
    byId("learner").hidden = !learner;
    if (!learner) return;
    const state = stateOf(learner, replicas);
    byId("learner").dataset.state = state.toLowerCase();
    setText(byId("learner-state"), state);
    setText(byId("learner-duty"), DUTIES[state]);
    setText(byId("learner-fault"), learner.error ?? "");
    this.#figures.show({
      version: learner.version,
      rejected: learner.num_rejections,
      held: learner.num_examples.toLocaleString("en"),
    });
    this.#showPromotions(learner.promotions);
  }

  #showPromotions(promotions) {
    if (JSON.stringify(promotions) === this.#promotions) return;
    this.#promotions = JSON.stringify(promotions);
    const item = (one) =>
      element("li", element("b", formatGain(one)), " ", element("span", describe(one)));
    byId("promotions").hidden = !promotions.length;
    byId("promotions").replaceChildren(...promotions.toReversed().map(item));
  }
}

function stateOf({ error, has_work }, replicas) {
  if (error) return "Fault";
  if (!has_work) return "Resting";
  return replicas.some(letsItTrain) ? "Training" : "Waiting";
}

function letsItTrain({ num_requests_running, num_requests_waiting, workers }) {
  const isIdle = num_requests_running + num_requests_waiting === 0;
  return isIdle || workers.some(({ device }) => device !== "cpu");
}
