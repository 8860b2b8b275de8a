// Puts a promotion of the drafter, and its time, into words.

const PERCENT = new Intl.NumberFormat("en", {
  style: "percent",
  signDisplay: "always",
  maximumSignificantDigits: 2,
});

export function gainOf({ served_length, candidate_length }) {
  return candidate_length / served_length - 1;
}

export function formatGain(promotion) {
  return PERCENT.format(gainOf(promotion));
}

export function describe({ version, time, served_length, candidate_length, num_requests }) {
  const lengths = `${served_length.toFixed(2)} to ${candidate_length.toFixed(2)} tokens per step`;
  return `Drafter ${version} at ${clock(time)}: ${lengths}, on ${num_requests} new requests.`;
}

/** With the date, unless it is today's. */
export function clock(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { day: "numeric", month: "short" };
  return date.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit" });
}
