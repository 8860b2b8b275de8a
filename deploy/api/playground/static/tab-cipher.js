// Encrypts what outlives the tab with a key that does not, so a closed tab's files are unreadable.
//
// Browsers offer no cipher to a page that came over plain HTTP from another machine. There the
// bytes stay as they are.

import { readItem, writeItem } from "./tab-storage.js";

const name = "AES-GCM";
const randomBytes = (count) => crypto.getRandomValues(new Uint8Array(count));

export async function encrypt(bytes) {
  if (!crypto.subtle) return { bytes };
  const iv = randomBytes(12);
  return { iv, bytes: await crypto.subtle.encrypt({ name, iv }, await tabKey(), bytes) };
}

/** Rejects if another tab's key encrypted it. */
export async function decrypt({ iv, bytes }) {
  return iv ? crypto.subtle.decrypt({ name, iv }, await tabKey(), bytes) : bytes;
}

function tabKey() {
  const key = readItem("cipher") ?? [...randomBytes(32)];
  writeItem("cipher", key);
  return crypto.subtle.importKey("raw", new Uint8Array(key), name, false, ["encrypt", "decrypt"]);
}
