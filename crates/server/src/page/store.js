// Chats, kept in the browser's own storage, each under a key of its own.

/**
 * @typedef {object} Turn
 * @property {string} question
 * @property {string} content
 * @property {string} reasoning
 * @property {string} model
 * @property {string} note What stands under the reply.
 * @property {"open" | "whole" | "cut" | "full"} state `full` is a reply that reached the end of the context.
 *
 * @typedef {object} Chat
 * @property {number} version
 * @property {string} id
 * @property {number} updated In milliseconds since 1970.
 * @property {string} model
 * @property {boolean} think
 * @property {string} draft
 * @property {Turn[]} turns
 * @property {number} first The turns before this one are no longer sent.
 * @property {number} tokens What the model held after the last reply.
 */

const VERSION = 1;
const PREFIX = "tare.chat.";
const CURRENT = "tare.current";

/**
 * @param {Chat} [last] Its model and its thinking carry over.
 * @returns {Chat}
 */
export function fresh(last) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  const chosen = { model: last?.model ?? "", think: last?.think ?? true };
  return { version: VERSION, id, updated: Date.now(), ...chosen, draft: "", turns: [], first: 0, tokens: 0 };
}

/**
 * @param {string | null} id
 * @returns {Chat | undefined} Nothing for a chat that is damaged, or of a later version. Those stay as they are.
 */
export function read(id) {
  try {
    const chat = JSON.parse(localStorage.getItem(PREFIX + id) ?? "");
    return chat.version === VERSION && Array.isArray(chat.turns) ? chat : undefined;
  } catch {
    return undefined;
  }
}

/** @returns {Chat} The one that this tab had open, or else the one that any tab had last. */
export function current() {
  try {
    return read(sessionStorage.getItem(CURRENT)) ?? read(localStorage.getItem(CURRENT)) ?? fresh();
  } catch {
    return fresh();
  }
}

/** @returns {Chat[]} Those with anything in them, newest first. */
export function all() {
  try {
    const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    const chats = ids.flatMap((key) => read(key.slice(PREFIX.length)) ?? []);
    return chats.filter((chat) => !isEmpty(chat)).toSorted((one, other) => other.updated - one.updated);
  } catch {
    return [];
  }
}

/**
 * @param {Chat} chat
 * @returns {boolean}
 */
export function isEmpty(chat) {
  return chat.turns.length === 0 && !chat.draft;
}

/**
 * @param {Chat} chat
 * @returns {boolean} Whether the browser took it.
 */
export function write(chat) {
  try {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
    for (const storage of [localStorage, sessionStorage]) storage.setItem(CURRENT, chat.id);
    return true;
  } catch {
    return false;
  }
}

/**
 * @param {Chat} chat
 * @returns {void}
 */
export function remove(chat) {
  if (read(chat.id)) localStorage.removeItem(PREFIX + chat.id);
}

/**
 * @param {(id: string) => void} listener Told of a chat that another tab has changed.
 * @returns {void}
 */
export function watch(listener) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && listener(key.slice(PREFIX.length)));
}

/**
 * @param {Turn[]} turns
 * @returns {{ role: string, content: string }[]} In OpenAI's form.
 */
export function messages(turns) {
  return turns.flatMap(({ question, content, state }) => [
    { role: "user", content: question },
    ...(state === "open" ? [] : [{ role: "assistant", content }]),
  ]);
}
