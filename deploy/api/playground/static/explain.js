// Words a failure in terms of the page's controls. The server's messages are written for programs
// and operators, and name fields and flags that the page does not show.

import { ServerError } from "./api.js";

const BY_CODE = {
  context_length_exceeded:
    "the chat is too long for the model. Shorten the message or the System text, " +
    "remove images, or start a New chat",
  too_many_images:
    "the chat has more images than the server takes. Remove some, or start a New chat",
  too_many_videos: "the chat has more clips than the server takes. Remove some, or start a New chat",
};
const BY_PARAM = {
  temperature: "the server refuses this Temperature. Change it in Settings",
  max_completion_tokens: "the server refuses this number of Max tokens. Change it in Settings",
};
const BY_STATUS = {
  403: "the server refuses pages at this address. Open the address that it printed when it started",
  408: "the upload stalled. Check the connection, and send again",
  413: "the chat’s files are too large to send. Remove some, or start a New chat",
  429: "the server is busy. Send again in a moment",
  502: "the server does not answer",
  503: "the server is starting or recovering. Try again in a moment",
  504: "the server ran out of time. Try again, or lower Max tokens in Settings",
};
const FLAG_OR_FIELD = /--[a-z]|[a-z]_[a-z]/;

/** A sentence without its capital and its full stop. */
export function explain(error) {
  if (!(error instanceof ServerError)) return error.message;
  const { code, param, status, message } = error;
  const known = BY_CODE[code] ?? BY_PARAM[param] ?? BY_STATUS[status];
  return known ?? (FLAG_OR_FIELD.test(message) ? "the server could not serve it" : message);
}

/** If the server refused one image: the indices of its message and part, and the cause. */
export function findRefusedPart({ param, message }) {
  const place = /^messages\.(\d+)\.content\.(\d+)$/.exec(param);
  const cause = /cannot be used: (.*)/s.exec(message)?.[1].replace(/ \(--[a-z-]+\)/, "");
  if (!place || !cause) return null;
  return {
    messageIndex: Number(place[1]),
    partIndex: Number(place[2]),
    cause: FLAG_OR_FIELD.test(cause) ? "the server cannot take it" : cause,
  };
}
