// The list of past chats.

import { add, addButton, find } from "./dom.js";
import * as store from "./store.js";

/** @typedef {import("./store.js").Chat} Chat */

const TITLE_LENGTH = 80;
const dialog = find("chats", HTMLDialogElement);
const list = find("chat-list", HTMLElement);

/**
 * @param {Chat} current Listed as it is now, even if the browser could not keep it.
 * @param {{ open: (chat: Chat) => void, remove: (chat: Chat) => void }} actions
 * @returns {void}
 */
export function showChats(current, actions) {
  const others = store.all().filter(({ id }) => id !== current.id);
  const chats = store.isEmpty(current) ? others : [current, ...others];
  list.replaceChildren();
  if (chats.length === 0) add(list, "li", "aside", "No chats yet.");
  for (const chat of chats) {
    const row = add(list, "li", "row");
    const title = (chat.turns[0]?.question ?? chat.draft).trim().slice(0, TITLE_LENGTH) || "Untitled";
    row.title = new Date(chat.updated).toLocaleString();
    addButton(row, title, () => {
      dialog.close();
      actions.open(chat);
    });
    addButton(row, "Export", () => download(chat));
    addButton(row, "Delete", () => {
      if (!confirm(`Delete "${title}" for good?`)) return;
      actions.remove(chat);
      row.remove();
    });
  }
  dialog.showModal();
}

/**
 * As the body of a chat request, which `/load` in `tare run` reads too.
 * @param {Chat} chat
 * @returns {void}
 */
function download(chat) {
  const draft = chat.draft ? [{ role: "user", content: chat.draft }] : [];
  const text = JSON.stringify({ model: chat.model, messages: [...store.messages(chat.turns), ...draft] }, null, 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `chat-${chat.id}.json` }).click();
  URL.revokeObjectURL(href);
}
