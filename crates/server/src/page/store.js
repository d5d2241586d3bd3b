// How chats are stored.
//
// Tabs cannot lock the storage, so a chat is split into values that are written separately, and no tab writes back a
// value that it has not changed:
//
//   tare.chat.ID            The head. It is written once, and the chat exists for as long as it does.
//   tare.part.ID.settings
//   tare.part.ID.draft
//   tare.part.ID.turn.TURN  While its reply is under way, only the tab that asked writes it.
//
// In version 1 the head held the whole chat. Such a head stays as it is, so it opens even when the storage is full, and
// each part takes the place of what the head says.

import * as storage from "./storage.js";

/**
 * @typedef {object} Turn
 * @property {string} id
 * @property {number} place Turns are in this order. Two that were asked at once have the same, and go by `id`.
 * @property {number} asked In milliseconds since 1970.
 * @property {number} saved When the tab that asked last wrote it.
 * @property {string} question
 * @property {string} content
 * @property {string} reasoning
 * @property {string} model
 * @property {string} note What stands under the reply.
 * @property {"open" | "whole" | "stopped" | "cut" | "full"} state `full` is a reply that reached the end of the context.
 * @property {number} leftOut How many of the chat's oldest turns are not sent, from this turn on.
 * @property {number} tokens What the model held at the reply's last token.
 * @property {Turn[]} others The question's other replies, which Retry has replaced, oldest first.
 *
 * @typedef {{ model: string, think: boolean }} Settings
 * @typedef {{ id: string, created: number, settings: Settings, draft: string, turns: Turn[] }} Chat
 *
 * @typedef {Pick<Turn, "question" | "content" | "reasoning" | "model" | "note" | "state">} TurnV1
 * @typedef {Settings & { id: string, updated: number, draft: string, turns: TurnV1[], first: number, tokens: number }} ChatV1
 */

const VERSION = 2;
const HEAD = "tare.chat.";
const PART = "tare.part.";
const CURRENT = "tare.current";

/** @returns {string} */
export function newId() {
  return crypto.getRandomValues(new Uint32Array(2)).join("-");
}

/**
 * @param {Settings} settings
 * @returns {Chat} One that is not stored yet.
 */
export function fresh(settings = { model: "", think: true }) {
  return { id: newId(), created: Date.now(), settings, draft: "", turns: [] };
}

/**
 * @param {string} id
 * @returns {Chat | undefined} Nothing for a chat that is damaged, or of a later version. Those stay as they are.
 */
export function read(id) {
  const chat = fromHead(id);
  if (!chat) return undefined;
  const turns = new Map(chat.turns.map((turn) => [turn.id, turn]));
  for (const key of storage.keys(`${PART}${id}.turn.`)) {
    const turn = storage.get(key);
    if (turn) turns.set(turn.id, turn);
  }
  return {
    ...chat,
    settings: storage.get(`${PART}${id}.settings`) ?? chat.settings,
    draft: storage.get(`${PART}${id}.draft`) ?? chat.draft,
    turns: [...turns.values()].toSorted((one, other) => one.place - other.place || one.id.localeCompare(other.id)),
  };
}

/**
 * @param {string} id
 * @returns {Chat | undefined}
 */
function fromHead(id) {
  const head = storage.get(HEAD + id);
  if (head?.version === VERSION) return { ...fresh(), id, created: head.created };
  if (head?.version === 1) return storage.attempt(() => fromVersion1(head));
  return undefined;
}

/**
 * @param {ChatV1} old
 * @returns {Chat}
 */
function fromVersion1(old) {
  const last = old.turns.at(-1);
  const isLastUnanswered = last && isUnanswered(last);
  const answered = isLastUnanswered ? old.turns.slice(0, -1) : old.turns;
  const draft = isLastUnanswered ? takenBack(last, old.draft) : old.draft;
  // Where every turn is left out, no reply came of leaving them out.
  const leftOut = old.first < answered.length ? old.first : 0;
  const shared = { asked: old.updated, saved: 0, leftOut, tokens: old.tokens, others: [] };
  const turns = answered.map((turn, place) => ({ ...turn, ...shared, id: String(place), place }));
  return { id: old.id, created: old.updated, settings: { model: old.model, think: old.think }, draft, turns };
}

/** @returns {Chat | undefined} The one that this tab had open, or else the one that any tab had last. */
export function current() {
  const own = storage.attempt(() => sessionStorage.getItem(CURRENT));
  const latest = storage.attempt(() => localStorage.getItem(CURRENT));
  return read(own ?? "") ?? read(latest ?? "");
}

/**
 * @param {string} id
 * @returns {void}
 */
export function setCurrent(id) {
  storage.attempt(() => sessionStorage.setItem(CURRENT, id));
  storage.attempt(() => localStorage.setItem(CURRENT, id));
}

/** @returns {Chat[]} Those with anything in them, newest first. */
export function all() {
  const chats = storage.keys(HEAD).flatMap((key) => read(key.slice(HEAD.length)) ?? []);
  return chats.filter((chat) => !isEmpty(chat)).toSorted((one, other) => updated(other) - updated(one));
}

/** @returns {string[]} The ids of chats with a draft or a turn that only this tab holds, for lack of room. */
export function unsaved() {
  const parts = storage.unsavedKeys().filter((key) => key.startsWith(PART) && !key.endsWith(".settings"));
  const withText = parts.filter((key) => storage.get(key));
  return withText.map((key) => key.slice(PART.length).split(".")[0]);
}

/**
 * @param {Chat} chat As `fresh` made it.
 * @returns {void}
 */
export function create({ id, created, settings }) {
  storage.set(HEAD + id, { version: VERSION, created });
  writeSettings(id, settings);
}

/**
 * @param {string} id
 * @param {Settings} settings
 * @returns {void}
 */
export function writeSettings(id, settings) {
  storage.set(`${PART}${id}.settings`, settings);
}

/**
 * @param {string} id
 * @param {string} draft
 * @returns {void}
 */
export function writeDraft(id, draft) {
  storage.set(`${PART}${id}.draft`, draft);
}

/**
 * @param {string} id
 * @param {Turn} turn
 * @returns {void}
 */
export function writeTurn(id, turn) {
  storage.set(`${PART}${id}.turn.${turn.id}`, turn);
}

/**
 * @param {string} id
 * @param {Turn} turn
 * @returns {void}
 */
export function removeTurn(id, turn) {
  storage.remove(`${PART}${id}.turn.${turn.id}`);
}

/**
 * @param {string} id
 * @returns {void}
 */
export function remove(id) {
  storage.remove(HEAD + id);
  removeOrphans(id);
}

/**
 * Removes the parts of a chat that has no head. A tab may have written some before it heard of the deletion.
 * @param {string} id
 * @returns {void}
 */
function removeOrphans(id) {
  if (storage.get(HEAD + id)) return;
  for (const key of storage.keys(`${PART}${id}.`)) storage.remove(key);
}

/**
 * @param {() => void} listener Told when another tab has changed the storage.
 * @returns {void}
 */
export function watch(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(HEAD)) removeOrphans(key.slice(HEAD.length));
    listener();
  });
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
 * @returns {number} In milliseconds since 1970.
 */
export function updated(chat) {
  return chat.turns.at(-1)?.asked ?? chat.created;
}

/**
 * @param {Chat} chat
 * @returns {number} How many of its oldest turns are not sent.
 */
export function leftOut(chat) {
  return chat.turns.at(-1)?.leftOut ?? 0;
}

/**
 * @param {TurnV1} turn
 * @returns {boolean}
 */
export function isUnanswered({ state, content, reasoning }) {
  return state === "open" && !content && !reasoning;
}

/**
 * @param {TurnV1} turn
 * @param {string} draft
 * @returns {string} The draft, with the turn's question back in it.
 */
export function takenBack(turn, draft) {
  return draft ? `${turn.question}\n\n${draft}` : turn.question;
}

/**
 * @param {Turn[]} turns
 * @param {string} question One more, if it is not empty.
 * @returns {{ role: string, content: string }[]} In OpenAI's form.
 */
export function messages(turns, question) {
  const list = [];
  for (const turn of turns) {
    list.push({ role: "user", content: turn.question });
    if (!isUnanswered(turn)) list.push({ role: "assistant", content: turn.content });
  }
  if (question) list.push({ role: "user", content: question });
  return list;
}
