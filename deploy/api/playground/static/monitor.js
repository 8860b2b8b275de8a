// Polls /cluster: briskly while there is work, slowly while there is none, and never while hidden.

import { getJson } from "./api.js";

const BRISK_MS = 500; // each poll takes a little from the cores that the model is on
const SLOW_MS = 5000;

export class Monitor {
  #busySeconds = new Map(); // at the last poll, by replica and process
  #polledAt = -Infinity;
  #lastInterval = 0;
  #endRest = () => {};

  constructor() {
    document.addEventListener("visibilitychange", () => this.wake());
  }

  wake() {
    this.#endRest();
  }

  /** For ever. Each worker that `onReplicas` gets has `busy`, from 0 to 1, or null if unknown. */
  async run({ expectsWork, onReplicas, onError }) {
    for (;;) {
      while (document.hidden) await this.#rest();
      let isBrisk = false;
      try {
        const replicas = this.#withBusyShares((await getJson("cluster")).replicas);
        isBrisk = replicas.some(isAtWork);
        await onReplicas(replicas);
      } catch (error) {
        onError(error);
      }
      await this.#rest(isBrisk || expectsWork() ? BRISK_MS : SLOW_MS);
    }
  }

  /** Until `wake`, or for so many milliseconds. */
  async #rest(milliseconds) {
    let timer;
    await new Promise((resolve) => {
      this.#endRest = resolve;
      if (milliseconds) timer = setTimeout(resolve, milliseconds);
    });
    clearTimeout(timer);
  }

  #withBusyShares(replicas) {
    const now = performance.now() / 1000;
    const interval = now - this.#polledAt;
    // The server's figures are up to one poll old, so they may span either of the two intervals.
    const seconds = Math.max(interval, this.#lastInterval);
    const before = this.#busySeconds;
    this.#busySeconds = new Map();
    this.#lastInterval = Number.isFinite(interval) ? interval : 0;
    this.#polledAt = now;

    const withShare = (replica, worker) => {
      if (worker.busy_seconds === null) return { ...worker, busy: null };
      const key = [replica.id, worker.name, worker.pid].join();
      this.#busySeconds.set(key, worker.busy_seconds);
      const worked = worker.busy_seconds - (before.get(key) ?? worker.busy_seconds);
      return { ...worker, busy: Math.min(Math.max(worked / seconds, 0), 1) };
    };
    return replicas.map((one) => ({ ...one, workers: one.workers.map((w) => withShare(one, w)) }));
  }
}

export function isAtWork({ num_requests_running, num_requests_waiting, workers }) {
  return num_requests_running + num_requests_waiting > 0 || workers.some(({ busy }) => busy > 0);
}
