// How chats are stored.
//
// Tabs cannot lock the storage, so a chat is split into values that are written separately, and no tab writes back a
// value that it has not changed:
//
//   tare.chat.ID            The head. It is written once, and the chat exists for as long as it does.
//   tare.part.ID.settings
//   tare.part.ID.draft
//   tare.part.ID.images     The draft's. Here and in a turn, an image is a reference to data that images.js keeps.
//   tare.part.ID.turn.TURN  While its reply is under way, only the tab that asked writes it.
//
// In version 1 the head held the whole chat. Such a head stays as it is, so it opens even when the storage is full, and
// each part takes the place of what the head says. Version 2 had no images.

import * as images from "./images.js";
import * as storage from "./storage.js";

/**
 * @typedef {import("./images.js").Image} Image
 * @typedef {{ text: string, images: Image[] }} Question
 *
 * @typedef {object} Turn
 * @property {string} id
 * @property {number} place Turns are in this order. Two that were asked at once have the same, and go by `id`.
 * @property {number} asked In milliseconds since 1970.
 * @property {number} saved When the tab that asked last wrote it.
 * @property {string} question
 * @property {Image[]} images The question's.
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
 * @typedef {{ id: string, created: number, settings: Settings, draft: string, draftImages: Image[], turns: Turn[] }} Chat
 *
 * @typedef {Pick<Turn, "question" | "content" | "reasoning" | "model" | "note" | "state">} TurnV1
 * @typedef {Settings & { id: string, updated: number, draft: string, turns: TurnV1[], first: number, tokens: number }} ChatV1
 */

const VERSION = 3;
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
  return { id: newId(), created: Date.now(), settings, draft: "", draftImages: [], turns: [] };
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
    if (turn) turns.set(turn.id, { images: [], ...turn });
  }
  return {
    ...chat,
    settings: storage.get(`${PART}${id}.settings`) ?? chat.settings,
    draft: storage.get(`${PART}${id}.draft`) ?? chat.draft,
    draftImages: storage.get(`${PART}${id}.images`) ?? [],
    turns: [...turns.values()].toSorted((one, other) => one.place - other.place || one.id.localeCompare(other.id)),
  };
}

/**
 * @param {string} id
 * @returns {Chat | undefined}
 */
function fromHead(id) {
  const head = storage.get(HEAD + id);
  if (head?.version === VERSION || head?.version === 2) return { ...fresh(), id, created: head.created };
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
  const shared = { asked: old.updated, saved: 0, leftOut, tokens: old.tokens, images: [], others: [] };
  const turns = answered.map((turn, place) => ({ ...turn, ...shared, id: String(place), place }));
  return { ...fresh({ model: old.model, think: old.think }), id: old.id, created: old.updated, draft, turns };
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

/** @returns {string[]} The ids of chats with a draft, a turn or an image that only this tab holds, for lack of room. */
export function unsaved() {
  const parts = storage.unsavedKeys().filter((key) => key.startsWith(PART) && !key.endsWith(".settings"));
  const withText = parts.filter((key) => storage.get(key));
  return [...withText.map((key) => key.slice(PART.length).split(".")[0]), ...images.unsavedChats()];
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
 * @param {Image[]} draftImages
 * @returns {void}
 */
export function writeDraftImages(id, draftImages) {
  if (draftImages.length > 0) storage.set(`${PART}${id}.images`, draftImages);
  else storage.remove(`${PART}${id}.images`);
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
  images.removeChat(id);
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
  return chat.turns.length === 0 && !chat.draft && chat.draftImages.length === 0;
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
  return [turn.question, draft].filter(Boolean).join("\n\n");
}

/**
 * @param {Turn} turn
 * @returns {Question}
 */
export function questionOf(turn) {
  return { text: turn.question, images: turn.images };
}

/**
 * @param {Chat} chat
 * @returns {Question} What is in its box.
 */
export function draftOf(chat) {
  return { text: chat.draft, images: chat.draftImages };
}

/**
 * @param {Question} question
 * @returns {boolean}
 */
export function isBlank(question) {
  return !question.text.trim() && question.images.length === 0;
}
