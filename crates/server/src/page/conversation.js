// The open chat, and all that changes it. A change goes to the store first and is then read back, as another tab's is.

import { asFailure } from "./api.js";
import { countTokens, fits, turnsToLeaveOut } from "./context.js";
import * as images from "./images.js";
import { stream } from "./reply.js";
import { checkServer, modelFor } from "./status.js";
import { retryUnsaved } from "./storage.js";
import * as store from "./store.js";

/**
 * @typedef {import("./api.js").Failure} Failure
 * @typedef {import("./store.js").Question} Question
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {"draft" | "last"} Source Where a question comes from: the box, or the last turn, whose reply is replaced.
 *
 * @typedef {object} Trouble Why the last question got no whole reply.
 * @property {Failure} failure
 * @property {Source} source Where the question is now.
 * @property {boolean} canLeaveOut Whether it would fit without the oldest turns.
 * @property {boolean} sawOutage Whether the server has been found away or locked since.
 */

const SAVE_MS = 250;
/** An open turn that has not been saved for so long has lost its tab. A silent stream has a heartbeat every 5 s. */
const ABANDONED_MS = 12_000;
/** Carries the id of a turn, to the tab that is writing its reply. */
const stopRequests = new BroadcastChannel("tare.stop");

const restored = store.current();
export let chat = restored ?? store.fresh();
/** @type {Trouble | null} */
export let trouble = null;
/** Whether the chat that was open before this one was deleted by another tab. */
export let wasDeleted = false;
/** Whether a question was held back because a reply is under way. */
export let mustWait = false;

let isStored = Boolean(restored);
/** @type {{ turn: Turn, controller: AbortController } | null} */
let running = null;
let listeners = { changed() {}, grew() {} };

/**
 * @param {typeof listeners} given `grew` is told of each token of this tab's reply, and `changed` of all else.
 * @returns {void}
 */
export function start(given) {
  listeners = given;
  if (isStored) store.setCurrent(chat.id);
  store.watch(refresh);
  stopRequests.addEventListener("message", ({ data }) => {
    if (data === running?.turn.id) halt("stopped");
  });
  addEventListener("pagehide", () => halt("cut"));
  // A page that Back returns to has missed what other tabs did.
  addEventListener("pageshow", refresh);
  setInterval(() => {
    if (running) saveRunning();
    else if (chat.turns.some(isAbandoned)) refresh();
  }, SAVE_MS);
  refresh();
}

/** @returns {boolean} Whether a reply is under way, in any tab. */
export function isBusy() {
  return chat.turns.some(({ state }) => state === "open");
}

/** @returns {void} */
function refresh() {
  retryUnsaved();
  const before = position();
  if (isStored) load();
  if (position() !== before) trouble = null;
  mustWait &&= isBusy();
  listeners.changed();
}

/** @returns {string} It changes when a question is asked, or another chat is opened. */
export function position() {
  return `${chat.id} ${store.updated(chat)}`;
}

/** @returns {void} */
function load() {
  const stored = store.read(chat.id);
  if (!stored) {
    running?.controller.abort();
    running = null;
    wasDeleted = !store.isEmpty(chat);
    chat = store.fresh(chat.settings);
    isStored = false;
    return;
  }
  chat = stored;
  chat.turns = chat.turns.map((turn) => (turn.id === running?.turn.id ? running.turn : turn));
  for (const turn of chat.turns.filter(isAbandoned)) {
    if (store.isUnanswered(turn)) {
      withdraw(turn);
      return load();
    }
    // This is not written: the turn's tab may only be asleep, and have more of the reply.
    markEnded(turn, "cut");
  }
}

/**
 * @param {Turn} turn
 * @returns {boolean}
 */
function isAbandoned(turn) {
  return turn.state === "open" && turn !== running?.turn && Math.abs(Date.now() - turn.saved) > ABANDONED_MS;
}

/**
 * Comes before any write, since a new chat is stored only once it is used.
 * @returns {void}
 */
function use() {
  if (!isStored) store.create(chat);
  isStored = true;
  wasDeleted = false;
  store.setCurrent(chat.id);
}

/**
 * @param {string} draft
 * @returns {void}
 */
export function setDraft(draft) {
  use();
  store.writeDraft(chat.id, draft);
  refresh();
}

/**
 * Adds an image to the draft.
 * @param {{ name: string, bytes: number }} file
 * @param {string} url Its data.
 * @returns {Promise<void>}
 */
export async function attach(file, url) {
  use();
  const chatId = chat.id;
  const image = { ...file, id: `${chatId}.${store.newId()}` };
  // The data goes first, so that another tab finds it when it hears of the image.
  await images.write(image.id, url);
  const stored = store.read(chatId);
  if (stored) store.writeDraftImages(chatId, [...stored.draftImages, image]);
  else images.remove(image.id);
  refresh();
}

/**
 * Takes an image out of the draft.
 * @param {string} imageId
 * @returns {void}
 */
export function detach(imageId) {
  // Another tab may have just sent it.
  refresh();
  store.writeDraftImages(chat.id, chat.draftImages.filter(({ id }) => id !== imageId));
  const isSent = chat.turns.some((turn) => turn.images.some(({ id }) => id === imageId));
  if (!isSent) images.remove(imageId);
  trouble = null;
  refresh();
}

/**
 * @param {Partial<import("./store.js").Settings>} change
 * @returns {void}
 */
export function choose(change) {
  use();
  store.writeSettings(chat.id, { ...chat.settings, ...change });
  refresh();
}

/**
 * @param {string} [id] Without one, a new chat.
 * @returns {void}
 */
export function open(id) {
  if (id === chat.id) return;
  halt("stopped");
  if (store.isEmpty(chat)) store.remove(chat.id);
  const stored = id ? store.read(id) : undefined;
  chat = stored ?? store.fresh(chat.settings);
  isStored = Boolean(stored);
  trouble = null;
  use();
  refresh();
}

/**
 * @param {string} id
 * @returns {void}
 */
export function remove(id) {
  if (id === chat.id) open();
  store.remove(id);
  refresh();
}

/**
 * @param {Source} source
 * @returns {{ history: Turn[], question: Question, replaced?: Turn }}
 */
export function pending(source) {
  if (source === "draft") return { history: chat.turns, question: store.draftOf(chat) };
  const replaced = chat.turns.at(-1);
  const question = replaced ? store.questionOf(replaced) : { text: "", images: [] };
  return { history: chat.turns.slice(0, -1), question, replaced };
}

/**
 * @param {Source} source
 * @param {number} leftOut It is a part of the new turn, so it is undone with the turn if no reply comes.
 * @returns {Promise<void>}
 */
export async function ask(source, leftOut = store.leftOut(chat)) {
  const { history, question, replaced } = pending(source);
  if (store.isBlank(question)) return;
  mustWait = isBusy();
  if (mustWait) return listeners.changed();
  const settings = { ...chat.settings, model: modelFor(chat.settings)?.id ?? chat.settings.model };
  /** @type {Turn} */
  const turn = {
    id: replaced?.id ?? store.newId(),
    place: replaced?.place ?? (history.at(-1)?.place ?? -1) + 1,
    asked: Date.now(),
    saved: Date.now(),
    question: question.text,
    images: question.images,
    content: "",
    reasoning: "",
    model: settings.model,
    note: "Sending…",
    state: "open",
    leftOut,
    tokens: history.at(-1)?.tokens ?? 0,
    others: replaced ? replies(replaced) : [],
  };
  const controller = new AbortController();
  running = { turn, controller };
  use();
  store.writeSettings(chat.id, settings);
  if (!replaced) {
    store.writeDraft(chat.id, "");
    store.writeDraftImages(chat.id, []);
  }
  store.writeTurn(chat.id, turn);
  refresh();

  const grew = () => {
    // A hidden tab's timers may run only once a minute, but its stream is still read.
    if (Date.now() - turn.saved >= SAVE_MS) saveRunning();
    listeners.grew();
  };
  try {
    await stream(settings, history.slice(leftOut), turn, controller.signal, grew);
  } catch (error) {
    if (controller.signal.aborted) return;
    const isBackInBox = store.isUnanswered(turn) && !replaced;
    halt("cut");
    return explain(asFailure(error), isBackInBox ? "draft" : "last", question);
  }
  saveRunning();
  running = null;
  refresh();
}

/** @returns {void} */
function saveRunning() {
  if (!running) return;
  running.turn.saved = Date.now();
  store.writeTurn(chat.id, running.turn);
}

/**
 * Stops the reply that is under way, in whichever tab.
 * @returns {void}
 */
export function stop() {
  halt("stopped");
  for (const turn of chat.turns) {
    if (turn.state === "open") stopRequests.postMessage(turn.id);
  }
}

/**
 * Ends this tab's reply early.
 * @param {"stopped" | "cut"} state
 * @returns {void}
 */
function halt(state) {
  if (!running) return;
  const { turn, controller } = running;
  controller.abort();
  running = null;
  if (store.isUnanswered(turn)) {
    withdraw(turn);
  } else {
    markEnded(turn, state);
    store.writeTurn(chat.id, turn);
  }
  refresh();
}

/**
 * @param {Turn} turn
 * @param {"stopped" | "cut"} state
 * @returns {void}
 */
function markEnded(turn, state) {
  turn.state = state;
  turn.note = state === "stopped" ? "Stopped" : "Cut short";
}

/**
 * Undoes a turn that got no reply, so that the screen shows only what the model has seen. The reply that it replaced
 * returns, or else its question goes back to the box.
 * @param {Turn} turn
 * @returns {void}
 */
function withdraw(turn) {
  if (turn.others.length > 0) return writeReplies(turn.others);
  // In this order, another tab that finds the same turn abandoned cannot put the question back twice.
  store.removeTurn(chat.id, turn);
  store.writeDraft(chat.id, store.takenBack(turn, chat.draft));
  store.writeDraftImages(chat.id, [...turn.images, ...chat.draftImages]);
}

/**
 * @param {Turn} turn
 * @returns {Turn[]} All the replies to its question. The last is the one that is shown.
 */
function replies(turn) {
  return [...turn.others, { ...turn, others: [] }];
}

/**
 * @param {Turn[]} all As `replies` lists them.
 * @returns {void}
 */
function writeReplies(all) {
  store.writeTurn(chat.id, { ...all[all.length - 1], others: all.slice(0, -1) });
}

/**
 * Shows the reply that came before a turn's present one. After the oldest comes the newest again.
 * @param {string} turnId
 * @returns {void}
 */
export function showOtherReply(turnId) {
  const turn = chat.turns.find(({ id }) => id === turnId);
  if (!turn || isBusy()) return;
  writeReplies([{ ...turn, others: [] }, ...turn.others]);
  refresh();
}

/**
 * @param {Failure} failure
 * @param {Source} source
 * @param {Question} question
 * @returns {Promise<void>}
 */
async function explain(failure, source, question) {
  const before = position();
  const found = { failure, source, canLeaveOut: false, sawOutage: false };
  if (failure.isTooLong && pending(source).history.length > store.leftOut(chat)) {
    try {
      found.canLeaveOut = await fits(chat.settings, question);
    } catch (error) {
      found.failure = asFailure(error);
    }
  }
  if (position() !== before) return;
  trouble = found;
  listeners.changed();
  checkServer();
}

/**
 * Asks again without the oldest turns, if that makes the question fit.
 * @param {Source} source
 * @returns {Promise<void>}
 */
export async function askWithFewerTurns(source) {
  const { history, question } = pending(source);
  const before = position();
  try {
    const leftOut = await turnsToLeaveOut(chat.settings, history, store.leftOut(chat), question);
    if (position() === before) ask(source, leftOut);
  } catch (error) {
    if (position() === before) explain(asFailure(error), source, question);
  }
}

/**
 * Sends the turns that were left out again, from the next question on.
 * @returns {Promise<void>}
 */
export async function putBack() {
  const before = position();
  // The turns return even if the server cannot count them now.
  const tokens = await countTokens(chat.settings, chat.turns).catch(() => undefined);
  const last = chat.turns.at(-1);
  if (!last || isBusy() || position() !== before) return;
  store.writeTurn(chat.id, { ...last, leftOut: 0, tokens: tokens ?? last.tokens });
  refresh();
}
