// What the page has to say above the box. It is worked out afresh at every change, so none of it outlasts its cause.

import { ADVICE } from "./api.js";
import { blindness, refusal } from "./attachments.js";
import { showChats } from "./chats.js";
import { ask, askWithFewerTurns, chat, isBusy, mustWait, pending, trouble, wasDeleted } from "./conversation.js";
import { add, addButton, find } from "./dom.js";
import { modelFor, server } from "./status.js";
import * as store from "./store.js";

/**
 * @typedef {import("./conversation.js").Source} Source
 * @typedef {{ words: string, isError?: boolean, actions?: Record<string, () => void> }} Notice
 */

const element = find("notice", HTMLElement);
let drawn = "";

/** @returns {void} */
export function drawNotices() {
  const notices = [aboutStorage(), aboutModel(), aboutImages(), aboutReply()].filter((notice) => notice !== undefined);
  // Buttons that were made again would lose a click or the focus.
  const content = JSON.stringify([trouble?.source, notices], (_, value) => (typeof value === "function" ? "" : value));
  if (content === drawn) return;
  drawn = content;
  element.hidden = notices.length === 0;
  element.replaceChildren();
  for (const { words, isError, actions = {} } of notices) {
    const row = add(element, "div", "row");
    add(row, "p", isError ? "error" : "", words);
    for (const [name, act] of Object.entries(actions)) {
      addButton(row, name, () => {
        find("prompt", HTMLElement).focus();
        act();
      });
    }
  }
}

/** @returns {Notice | undefined} */
function aboutStorage() {
  if (wasDeleted) return { words: "The chat that was open here was deleted in another tab." };
  const unsaved = store.unsaved();
  if (unsaved.length === 0) return undefined;
  const which = unsaved.includes(chat.id) ? "this chat" : "an earlier chat";
  const words = `The browser has no room to keep ${which}, so only this tab has all of it. Export it, or delete others.`;
  return { words, isError: true, actions: { Chats: showChats } };
}

/** @returns {Notice | undefined} */
function aboutModel() {
  const wanted = chat.settings.model;
  const served = modelFor(chat.settings)?.id;
  if (!wanted || !served || served === wanted) return undefined;
  return { words: `This chat's model, ${wanted}, is no longer served. The next reply will be from ${served}.` };
}

/** @returns {Notice | undefined} */
function aboutImages() {
  const refused = refusal();
  if (blindness() && chat.draftImages.length > 0) {
    return { words: `${blindness()} Remove them from your message, or choose a model that can.`, isError: true };
  }
  return refused ? { words: refused, isError: true } : undefined;
}

/** @returns {Notice | undefined} */
function aboutReply() {
  if (mustWait) return { words: "A reply is still being written. Send your message when it ends, or stop it." };
  if (isBusy()) return undefined;
  if (trouble) return aboutTrouble(trouble);
  const state = chat.turns.at(-1)?.state;
  if (state === "cut") return { words: "The last reply was cut short.", actions: waysOn("last", false) };
  if (state !== "full") return undefined;
  const hasEarlier = chat.turns.length - 1 > store.leftOut(chat);
  return { words: "The context is full, so the reply was cut.", isError: true, actions: waysOn("last", hasEarlier) };
}

/**
 * @param {import("./conversation.js").Trouble} trouble
 * @returns {Notice}
 */
function aboutTrouble({ failure, source, canLeaveOut, sawOutage }) {
  const actions = waysOn(source, false);
  if (server.state === "locked") return { words: ADVICE[401], isError: true, actions };
  if (server.state === "away") {
    return { words: failure.status === 0 ? failure.message : ADVICE[0], isError: true, actions };
  }
  if (sawOutage) {
    const now = failure.status === 401 ? "The key is accepted." : "The server is back.";
    const left = source === "draft" ? "Your message is still in the box." : "The last reply is unfinished.";
    return { words: `${now} ${left}`, actions };
  }
  if (!failure.isTooLong) return { words: failure.message, isError: true, actions };
  let cause = "Shorten the text, which is too long by itself";
  if (canLeaveOut) cause = "This chat has outgrown the context";
  else if (pending(source).question.images.length > 0) cause = "Remove an image or shorten the text: they do not fit";
  return { words: `${cause} (${failure.message}).`, isError: true, actions: waysOn(source, canLeaveOut) };
}

/**
 * @param {Source} source
 * @param {boolean} canLeaveOut
 * @returns {Record<string, () => void>}
 */
function waysOn(source, canLeaveOut) {
  const retry = { Retry: () => ask(source) };
  return canLeaveOut ? { "Leave out the oldest turns": () => askWithFewerTurns(source), ...retry } : retry;
}
