// Talks to the server. Paths are relative, so the page works under any route prefix.

import { askForKey, authorization } from "./key.js";

const PATIENCE_MS = 10_000; // Serve holds a request for as long as no replica is up

export class KeyError extends Error {}

/** An error in OpenAI's shape. One that ends a stream has no status. */
export class ServerError extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

/** Without the right key, this waits until one is entered. */
export async function getJson(path) {
  for (;;) {
    try {
      const response = await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
      return await response.json();
    } catch (error) {
      if (!(error instanceof KeyError)) throw error;
      await askForKey();
    }
  }
}

/** Yields a chat completion's chunks. Throws if it is refused, fails or is aborted. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({
    ...fields,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    return_tokens: true,
  });
  const headers = { "Content-Type": "application/json" };
  const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
  for await (const data of readEvents(response.body)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(chunk.error);
    yield chunk;
  }
  throw new Error("the connection broke");
}

async function request(path, options) {
  const headers = { ...options.headers, ...authorization() };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw new Error("the server does not answer");
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError();
  const refusal = await response.json().catch(() => null); // a proxy's need not be JSON
  const message = `the server answered with status ${response.status}`;
  throw new ServerError({ message, ...refusal?.error }, response.status);
}

/** The data of each server-sent event, until the stream ends or breaks. */
async function* readEvents(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
  }
}
