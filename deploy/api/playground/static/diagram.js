// Draws each replica as the ring that a step goes round, with how busy each actor is.

import { element, Figures, setText } from "./dom.js";
import { outOf } from "./meter.js";
import { isAtWork } from "./monitor.js";

const NUM_BARS = 20;
const MOST_OPEN_REPLICAS = 2;
const TITLES = { encoder: "Vision encoder", drafter: "Drafter" };
const DUTIES = {
  coordinator: "Queues requests, and plans each step.",
  copier: "Queues requests, plans each step, and guesses the next tokens by copying earlier text.",
  encoder: "Turns images into input for the model.",
  drafter: "Guesses the next tokens, for the model to check.",
  follower: "Runs another part of the same layers.",
};
const CARGO = { encoder: "embeddings", stage: "hidden states" };

export class Diagram {
  #node;
  #rings = new Map(); // by what each was drawn from

  constructor(node) {
    this.#node = node;
  }

  show(replicas) {
    const rings = new Map();
    for (const replica of replicas) {
      const shape = shapeOf(replica);
      const ring = this.#rings.get(shape) ?? new Ring(replica, rings.size < MOST_OPEN_REPLICAS);
      ring.show(replica);
      rings.set(shape, ring);
    }
    // Moving a ring in the document would take the keyboard's focus from it.
    if ([...rings.keys()].join() !== [...this.#rings.keys()].join()) {
      this.#node.replaceChildren(...[...rings.values()].map((ring) => ring.node));
    }
    this.#rings = rings;
  }
}

function shapeOf({ id, workers, links, speculation }) {
  const places = workers.map((w) => [w.name, w.host, w.device, w.layers]);
  return JSON.stringify([id, links, places, Boolean(speculation)]);
}

class Ring {
  #state = element("span.state");
  #figures;
  #actors;

  constructor(replica, isOpen) {
    const { id, workers, links, speculation } = replica;
    this.#actors = new Map(workers.map((worker) => [worker.name, new Actor(worker, workers)]));
    const nodesOf = (role) =>
      workers.filter((worker) => worker.role === role).map(({ name }) => this.#actors.get(name).node);
    const wireFrom = ({ name, role }) =>
      wire(CARGO[role], links.find((link) => link.from === name)?.transport);

    const encoder = workers.find(({ role }) => role === "encoder");
    const chain = workers.filter(({ role, shard }) => role !== "encoder" && !shard);
    const stepOf = (leader) => {
      if (leader.num_shards === 1) return this.#actors.get(leader.name).node;
      const shards = workers.slice(workers.indexOf(leader)).slice(0, leader.num_shards);
      const nodes = shards.map(({ name }) => this.#actors.get(name).node);
      return element("div.shards", ...nodes, element("p.sums", "These run at once, and add up their results."));
    };
    const hasDrafter = chain.some(({ role }) => role === "drafter");
    this.#figures = new Figures({
      running: "Running",
      waiting: "Waiting",
      ...(encoder && { images: "Image cache hits" }),
    });
    const ring = element(
      "div.ring",
      element(
        "div.actor.coordinator",
        element("h3", "Coordinator"),
        element("p.duty", speculation && !hasDrafter ? DUTIES.copier : DUTIES.coordinator),
        this.#figures.node,
      ),
      element(
        "div.fork",
        wire("batches"),
        encoder && element("div.branch", wire("images"), ...nodesOf("encoder"), wireFrom(encoder)),
      ),
      ...chain.flatMap((worker, i) => [i > 0 && wireFrom(chain[i - 1]), stepOf(worker)]),
      element("p.way-back", element("span", hasDrafter ? "tokens and drafts" : "tokens")),
    );
    const summary = element("summary", element("span.name", `Replica ${id}`), this.#state);
    this.node = Object.assign(element("details.replica", summary, ring), { open: isOpen });
  }

  show(replica) {
    const { encoder_cache_hits: hits, encoder_cache_misses: misses } = replica;
    const state = !replica.ready ? "Recovering" : isAtWork(replica) ? "Working" : "Idle";
    this.node.dataset.state = state.toLowerCase();
    setText(this.#state, state);
    this.#figures.show({
      running: replica.num_requests_running,
      waiting: replica.num_requests_waiting,
      images: outOf(hits, hits + misses),
    });
    for (const { name, busy } of replica.workers) {
      const actor = this.#actors.get(name);
      actor.show(replica.ready ? busy : null);
      if (state === "Working") actor.record(busy); // so the last work stays in view while idle
    }
  }
}

class Actor {
  #share = element("span");
  #bars = element("div.bars", ...Array.from({ length: NUM_BARS }, () => element("i")));

  constructor(worker, workers) {
    const isSpread = workers.some(({ node }) => node !== worker.node);
    const facts = [layersOf(worker), worker.device, isSpread && worker.host].filter(Boolean);
    this.node = element(
      "div.actor",
      element("h3", titleOf(worker, workers)),
      element("p.share", this.#share, " busy"),
      element("p.duty", dutyOf(worker, workers)),
      element("p.facts", facts.join(" · ")),
      this.#bars,
    );
    this.node.dataset.role = worker.role;
  }

  show(busy) {
    setText(this.#share, busy === null ? "–" : `${Math.round(busy * 100)}%`);
    this.node.classList.toggle("busy", busy >= 0.005);
  }

  record(busy) {
    const oldest = this.#bars.firstChild;
    oldest.style.setProperty("--busy", busy ?? 0);
    oldest.classList.toggle("busy", busy >= 0.005);
    this.#bars.append(oldest);
  }
}

function titleOf(worker, workers) {
  const alike = workers.filter(({ role }) => role === worker.role);
  if (worker.role === "stage") {
    const stage = `Stage ${Math.floor(alike.indexOf(worker) / worker.num_shards)}`;
    return worker.num_shards > 1 ? `${stage}, shard ${worker.shard}` : stage;
  }
  return alike.length > 1 ? `Encoder ${alike.indexOf(worker)}` : TITLES[worker.role];
}

function dutyOf(worker, workers) {
  if (worker.role !== "stage") return DUTIES[worker.role];
  if (worker.shard) return DUTIES.follower;
  const stages = workers.filter(({ role, shard }) => role === "stage" && !shard);
  if (stages.length === 1) return "Runs the model, and picks each token.";
  if (worker === stages.at(-1)) return "Runs the last layers, and picks each token.";
  return `Runs the model’s ${worker === stages[0] ? "first" : "next"} layers.`;
}

function layersOf({ layers }) {
  if (!layers) return null;
  const [first, stop] = layers;
  return stop - first > 1 ? `layers ${first}–${stop - 1}` : `layer ${first}`;
}

function wire(cargo, transport) {
  return element("p.wire", transport ? `${cargo} · ${transport}` : cargo);
}
