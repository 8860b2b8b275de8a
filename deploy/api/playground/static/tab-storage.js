// Values that survive a reload, and that no other tab sees.

// Servers behind one proxy may differ only in their route prefix.
const PREFIX = `eyrie:${new URL(".", location).pathname}:`;

/** Null if there is none, or the browser blocks site data. */
export function readItem(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Null removes the item. Returns false if the storage is full or blocked. */
export function writeItem(name, value) {
  try {
    if (value === null) sessionStorage.removeItem(PREFIX + name);
    else sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
