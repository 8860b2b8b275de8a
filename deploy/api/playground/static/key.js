// Asks for the API key, and keeps it for as long as the tab is open.

import { byId } from "./dom.js";
import { readItem, writeItem } from "./tab-storage.js";

const form = byId("key-form");
const field = byId("key");

let key = readItem("key");
let entry = null; // a promise, while the form is up

export function authorization() {
  if (!key) return {};
  // A header holds bytes, and the server compares them with its key's UTF-8.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

export function forgetKey() {
  writeItem("key", null);
}

/** Resolves once another key has been entered. */
export function askForKey() {
  if (entry) return entry;
  byId("key-prompt").textContent = key
    ? "That API key was refused. Try another."
    : "This server needs its API key.";
  form.hidden = false;
  field.focus();
  entry = new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
  return entry;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  key = field.value.trim();
  writeItem("key", key);
  entry = null;
  form.reset();
  form.hidden = true;
  byId("text").focus();
});
