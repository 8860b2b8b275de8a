// Charts the acceptance length of all the replicas over time, with a mark for each promotion.
//
// The time axis leaves out idle time, or a night's rest would squeeze the work into a sliver.

import { byId, element, setText } from "./dom.js";
import { clock, describe, formatGain, gainOf } from "./promotion.js";

const PERIOD_S = 30;
const MOST_POINTS = 40;
const LABEL_WIDTH = 0.18; // as a share of the plot's

export class Chart {
  #marks = null; // as last drawn

  show(replicas, promotions) {
    const periods = sumPeriods(replicas);
    byId("chart").hidden = periods.length < 2;
    if (byId("chart").hidden) return;

    const events = timeline(periods, promotions);
    const points = events.filter(({ steps }) => steps);
    const lengths = points.map(({ tokens, steps }) => tokens / steps);
    const top = Math.max(2, Math.ceil(2 * Math.max(...lengths)) / 2);
    const heightOf = (length) => (length - 1) / (top - 1);
    const line = points.map(({ x }, i) => `${x},${1 - heightOf(lengths[i])}`).join(" ");
    const end = points.at(-1).x;
    byId("chart-line").setAttribute("points", line);
    byId("chart-area").setAttribute("points", `0,1 ${line} ${end},1`);
    place(byId("chart-end"), { x: end, y: heightOf(lengths.at(-1)) });
    this.#showMarks(events.filter(({ promotion }) => promotion));

    const [first, last] = [lengths[0], lengths.at(-1)].map((length) => length.toFixed(2));
    const [since, until] = [periods[0].start, events.at(-1).time].map(clock);
    setText(byId("chart-latest"), last);
    setText(byId("chart-top"), top.toFixed(1));
    setText(byId("chart-since"), since);
    setText(byId("chart-until"), until);
    byId("plot").ariaLabel = `From ${first} tokens per step at ${since} to ${last} at ${until}.`;
  }

  /** Where labels would collide, the greater gain's stays. Each mark also has a tooltip. */
  #showMarks(marks) {
    if (JSON.stringify(marks) === this.#marks) return; // a new element would close its tooltip
    this.#marks = JSON.stringify(marks);
    const labelled = [];
    for (const mark of marks.toSorted((a, b) => gainOf(b.promotion) - gainOf(a.promotion))) {
      if (labelled.every(({ x }) => Math.abs(x - mark.x) >= LABEL_WIDTH)) labelled.push(mark);
    }
    const nodes = marks.map((mark) => {
      const { x, promotion } = mark;
      const label = labelled.includes(mark) && element("span", formatGain(promotion));
      const node = Object.assign(element("div.promotion", label), { title: describe(promotion) });
      return place(node, { x });
    });
    byId("chart-marks").replaceChildren(...nodes);
  }
}

/** Replicas begin their periods at the same moments. */
function sumPeriods(replicas) {
  const sums = new Map();
  for (const period of replicas.flatMap(({ speculation }) => speculation?.history ?? [])) {
    const { start, num_steps, num_tokens } = period;
    const { steps = 0, tokens = 0 } = sums.get(start) ?? {};
    sums.set(start, { start, steps: steps + num_steps, tokens: tokens + num_tokens });
  }
  return [...sums.values()].sort((a, b) => a.start - b.start);
}

/** Points and promotions, with `x` from 0 to 1. A point pools periods, never across a promotion. */
function timeline(periods, promotions) {
  const events = [
    ...periods.map((period) => ({ ...period, time: period.start + PERIOD_S / 2, size: 1 })),
    ...promotions.map((promotion) => ({ promotion, time: promotion.time })),
  ].sort((a, b) => a.time - b.time);
  const pooled = [];
  for (const event of events.slice(events.findIndex(({ steps }) => steps))) {
    const last = pooled.at(-1);
    if (event.steps && last?.size < periods.length / MOST_POINTS) {
      for (const name of ["steps", "tokens", "size"]) last[name] += event[name];
      last.time = event.time;
    } else {
      pooled.push(event);
    }
  }
  return pooled.map((event, i) => ({ ...event, x: i / (pooled.length - 1) }));
}

function place(node, shares) {
  for (const [axis, share] of Object.entries(shares)) node.style.setProperty(`--${axis}`, share);
  return node;
}
