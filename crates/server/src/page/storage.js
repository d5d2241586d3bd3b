// JSON values in the browser's `localStorage`. One that it has no room for is held in this tab until there is.

/** @type {Map<string, string>} */
const unsaved = new Map();

/**
 * A browser that is set to keep nothing throws at any use of its storage, and a full one throws at a write.
 * @template T
 * @param {() => T} use
 * @returns {T | undefined} Nothing if it threw.
 */
export function attempt(use) {
  try {
    return use();
  } catch {
    return undefined;
  }
}

/**
 * @param {string} key
 * @returns {any} Nothing for a value that is missing or damaged.
 */
export function get(key) {
  return attempt(() => JSON.parse(unsaved.get(key) ?? localStorage.getItem(key) ?? ""));
}

/**
 * @param {string} key
 * @param {unknown} value
 * @returns {void}
 */
export function set(key, value) {
  write(key, JSON.stringify(value));
}

/**
 * @param {string} key
 * @param {string} text
 * @returns {void}
 */
function write(key, text) {
  try {
    localStorage.setItem(key, text);
    unsaved.delete(key);
  } catch {
    unsaved.set(key, text);
  }
}

/**
 * @param {string} key
 * @returns {void}
 */
export function remove(key) {
  unsaved.delete(key);
  attempt(() => localStorage.removeItem(key));
}

/**
 * @param {string} prefix
 * @returns {string[]}
 */
export function keys(prefix) {
  const saved = attempt(() => Object.keys(localStorage)) ?? [];
  return [...new Set([...saved, ...unsaved.keys()])].filter((key) => key.startsWith(prefix));
}

/** @returns {string[]} */
export function unsavedKeys() {
  return [...unsaved.keys()];
}

/** @returns {void} */
export function retryUnsaved() {
  for (const [key, text] of unsaved) write(key, text);
}
