// Keeps images' files in IndexedDB, since a tab's own storage is too small for one phone photo.
//
// All tabs share IndexedDB, and it outlives them. So each tab holds a lease on the images that it
// uses, and any tab deletes those that are under no lease. They are encrypted with the tab's key.

import { decrypt, encrypt } from "./tab-cipher.js";
import { readItem, writeItem } from "./tab-storage.js";

const STORE = "images";
const LEASE_PREFIX = "eyrie:lease:";
const LEASE_MS = 24 * 60 * 60 * 1000; // long, since a tab that is asleep cannot renew its lease

let database;
let lastUpdate = Promise.resolve();

// The lease's name is in the tab's storage only between two pages. A duplicated tab gets a copy of
// that storage, and must not share the lease.
const ownLease = readItem("lease") ?? LEASE_PREFIX + randomId();
writeItem("lease", null);
addEventListener("pageshow", () => writeItem("lease", null));
addEventListener("pagehide", () => writeItem("lease", ownLease));

/** `crypto.randomUUID` is missing over plain HTTP, which is how a phone on the LAN connects. */
export function randomId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** Null if it is not in the store. */
export async function loadFile(id) {
  const record = await transact((store) => store.get(id)).catch(() => null);
  const bytes = record && (await decrypt(record).catch(() => null));
  return bytes ? new Blob([bytes], { type: record.type }) : null;
}

/** Renews this tab's lease, on just these images. Rejects if the storage is full or blocked. */
export async function storeImages(images) {
  const lease = { ids: images.map(({ id }) => id), expiresAt: Date.now() + LEASE_MS };
  if (images.length) localStorage.setItem(ownLease, JSON.stringify(lease));
  else localStorage.removeItem(ownLease);

  await afterEarlierUpdates(async () => {
    const stored = await deleteUnleased();
    for (const { id, file } of images.filter(({ id }) => !stored.includes(id))) {
      const blob = await file;
      if (!blob) continue;
      // As bytes, since Safari's private windows do not store a Blob.
      const record = { type: blob.type, ...(await encrypt(await blob.arrayBuffer())) };
      await transact((store) => store.put(record, id));
    }
  });
}

/** Deletes every tab's images. A tab that is still open stores its own again. */
export async function eraseImages() {
  await afterEarlierUpdates(() => deleteUnleased(Infinity));
}

export function onLeaseEnded(listener) {
  addEventListener("storage", ({ key, newValue }) => key === ownLease && !newValue && listener());
}

function afterEarlierUpdates(update) {
  lastUpdate = lastUpdate.then(update, update);
  return lastUpdate;
}

/** Resolves to the ids that were stored before. */
function deleteUnleased(now = Date.now()) {
  return transact((store) => {
    const request = store.getAllKeys();
    request.onsuccess = () => {
      const leased = leasedIds(now);
      for (const id of request.result) if (!leased.has(id)) store.delete(id);
    };
    return request;
  });
}

/** Also ends the leases that have expired by `now`. */
function leasedIds(now) {
  const leased = new Set();
  for (const [name, json] of Object.entries(localStorage)) {
    if (!name.startsWith(LEASE_PREFIX)) continue;
    const { ids, expiresAt } = JSON.parse(json);
    if (expiresAt <= now) localStorage.removeItem(name);
    else for (const id of ids) leased.add(id);
  }
  return leased;
}

/** Resolves to the request's result, once its transaction is committed. */
async function transact(makeRequest) {
  const transaction = (await (database ??= openDatabase())).transaction(STORE, "readwrite");
  const request = makeRequest(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("eyrie");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
