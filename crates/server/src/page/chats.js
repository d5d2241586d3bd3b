// The list of past chats.

import { open, remove } from "./conversation.js";
import { add, addButton, find } from "./dom.js";
import { messages } from "./messages.js";
import * as store from "./store.js";

const TITLE_CHARACTERS = 80;
const dialog = find("chats", HTMLDialogElement);
const list = find("chat-list", HTMLElement);
let drawn = "";

/** @returns {void} */
export function showChats() {
  dialog.showModal();
  drawChats();
}

/**
 * Keeps an open list in line with the store. A row holds only its chat's id, so it never acts on an old copy.
 * @returns {void}
 */
export function drawChats() {
  if (!dialog.open) return;
  const rows = store.all().map((chat) => ({ id: chat.id, title: titleOf(chat), updated: store.updated(chat) }));
  // Buttons that were made again would lose a click or the focus.
  if (JSON.stringify(rows) === drawn) return;
  drawn = JSON.stringify(rows);
  list.replaceChildren();
  if (rows.length === 0) add(list, "li", "aside", "No chats yet.");
  for (const { id, title, updated } of rows) {
    const row = add(list, "li", "row");
    addButton(row, title, () => {
      dialog.close();
      open(id);
      find("prompt", HTMLElement).focus();
    });
    add(row, "span", "aside", new Date(updated).toLocaleString([], { dateStyle: "short", timeStyle: "short" }));
    addButton(row, "Export", () => download(id));
    addButton(row, "Delete", () => {
      if (confirm(`Delete "${title}" for good?`)) remove(id);
    });
  }
}

/**
 * @param {import("./store.js").Chat} chat
 * @returns {string}
 */
function titleOf(chat) {
  const first = chat.turns[0] ? store.questionOf(chat.turns[0]) : store.draftOf(chat);
  const text = first.text.trim() || (first.images[0]?.name ?? "");
  // A character is one or two of a string's units.
  const characters = Array.from(text.slice(0, 2 * TITLE_CHARACTERS + 1));
  const ellipsis = characters.length > TITLE_CHARACTERS ? "…" : "";
  return characters.slice(0, TITLE_CHARACTERS).join("") + ellipsis || "Untitled";
}

/**
 * As the body of a chat request, which `/load` in `tare run` reads too.
 * @param {string} id
 * @returns {Promise<void>}
 */
async function download(id) {
  const chat = store.read(id);
  if (!chat) return;
  const body = { model: chat.settings.model, messages: await messages(chat.turns, store.draftOf(chat)) };
  const href = URL.createObjectURL(new Blob([JSON.stringify(body, null, 2)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `chat-${id}.json` }).click();
  URL.revokeObjectURL(href);
}
