// The data of images, in the browser's IndexedDB, since one photo can fill `localStorage`. An image that the browser has
// no room for is held in this tab until there is.

/**
 * @typedef {object} Image What a chat holds in the place of an image's data.
 * @property {string} id Its chat's id, a dot, and an id of its own.
 * @property {string} name Its file's.
 * @property {number} bytes Its file's size.
 */

/** In base64, this much stays within the 32 MiB that the server takes in one request. */
export const MOST_MEGABYTES = 24;
const TABLE = "images";

/** @type {Map<string, string>} */
const unsaved = new Map();

/**
 * @param {{ bytes: number }[]} images
 * @returns {boolean} Whether one request can carry them all.
 */
export function fitOneRequest(images) {
  return images.reduce((sum, { bytes }) => sum + bytes, 0) <= MOST_MEGABYTES * 1e6;
}

/** @returns {Promise<IDBDatabase>} */
function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("tare", 1);
    request.addEventListener("upgradeneeded", () => request.result.createObjectStore(TABLE));
    request.addEventListener("success", () => resolve(request.result));
    request.addEventListener("error", () => reject(request.error));
  });
}

/**
 * @param {IDBTransactionMode} mode
 * @param {(table: IDBObjectStore) => IDBRequest} act
 * @returns {Promise<any>} The request's result. Nothing if the browser is full, or is set to keep nothing.
 */
async function transact(mode, act) {
  let database;
  try {
    database = await connect();
    const transaction = database.transaction(TABLE, mode);
    const request = act(transaction.objectStore(TABLE));
    // A write that finds no room succeeds as a request, and only then aborts.
    return await new Promise((resolve) => {
      transaction.addEventListener("complete", () => resolve(request.result));
      transaction.addEventListener("abort", () => resolve(undefined));
    });
  } catch {
    return undefined;
  } finally {
    database?.close();
  }
}

/**
 * @param {string} id
 * @returns {Promise<string | undefined>} A `data:` URL. Nothing for an image that the browser has lost.
 */
export async function read(id) {
  return unsaved.get(id) ?? transact("readonly", (table) => table.get(id));
}

/**
 * @param {string} id
 * @param {string} url
 * @returns {Promise<void>}
 */
export async function write(id, url) {
  const isSaved = await transact("readwrite", (table) => table.put(url, id));
  if (!isSaved) unsaved.set(id, url);
}

/**
 * @param {string} id
 * @returns {Promise<void>}
 */
export async function remove(id) {
  unsaved.delete(id);
  await transact("readwrite", (table) => table.delete(id));
  await retryUnsaved();
}

/**
 * @param {string} chatId
 * @returns {Promise<void>}
 */
export async function removeChat(chatId) {
  const prefix = `${chatId}.`;
  for (const id of unsaved.keys()) {
    if (id.startsWith(prefix)) unsaved.delete(id);
  }
  await transact("readwrite", (table) => table.delete(IDBKeyRange.bound(prefix, `${prefix}\uffff`)));
  await retryUnsaved();
}

/** @returns {string[]} The ids of chats with an image that only this tab holds. */
export function unsavedChats() {
  return Array.from(unsaved.keys(), (id) => id.split(".")[0]);
}

/** @returns {Promise<void>} */
async function retryUnsaved() {
  for (const [id, url] of unsaved) {
    if (await transact("readwrite", (table) => table.put(url, id))) unsaved.delete(id);
  }
}
