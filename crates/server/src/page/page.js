// Ties the controls to the open chat, and draws it.

import { attaching, drawAttachments, refusal, startAttachments } from "./attachments.js";
import { drawChats, showChats } from "./chats.js";
import { ask, chat, choose, isBusy, open, setDraft, start, stop, trouble } from "./conversation.js";
import { count, find, setText } from "./dom.js";
import { drawChat } from "./log.js";
import { drawNotices } from "./notices.js";
import { following, showEnd } from "./scroll.js";
import { modelFor, poll, server } from "./status.js";
import { unsaved } from "./store.js";

const input = find("prompt", HTMLTextAreaElement);
const picker = find("model", HTMLSelectElement);
const think = find("think", HTMLInputElement);
const stopButton = find("stop", HTMLButtonElement);
let frame = 0;

/** @returns {void} */
function draw() {
  following(() => {
    drawControls();
    drawAttachments();
    drawNotices();
    drawChat();
  });
}

/**
 * Tokens may come faster than the screen can be laid out.
 * @returns {void}
 */
function drawSoon() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    draw();
  });
}

/** @returns {void} */
function drawControls() {
  const model = modelFor(chat.settings);
  const ids = model ? server.models.map(({ id }) => id) : [chat.settings.model].filter(Boolean);
  if (JSON.stringify(ids) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...ids.map((id) => new Option(id, id)));
  }
  if (model && picker.value !== model.id) picker.value = model.id;
  find("think-label", HTMLElement).hidden = !model?.thinks;
  think.checked = chat.settings.think;
  const held = chat.turns.at(-1)?.tokens ?? 0;
  const limit = model?.context_tokens;
  const tokens = limit ? `${count(Math.min(held, limit))} of ${count(limit)}` : count(held);
  setText(find("context", HTMLElement), `This chat: ${tokens} tokens.`);
  stopButton.hidden = !isBusy();
  // A disabled button would swallow a second click, and the focus with it.
  find("send", HTMLButtonElement).ariaDisabled = String(isBusy());
}

/** @returns {void} */
function drawBox() {
  if (input.value !== chat.draft) input.value = chat.draft;
  following(() => {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
  });
}

/** @returns {Promise<void>} */
async function send() {
  input.focus();
  if (attaching) {
    // The message waits for the files that were just given, and does not go without one of them.
    await attaching;
    if (refusal()) return;
  }
  if (!isBusy()) showEnd();
  ask("draft");
}

/** @returns {void} */
function stopReply() {
  if (!isBusy()) return;
  stop();
  input.focus();
}

/**
 * @param {KeyboardEvent} event
 * @returns {boolean} Whether the key is for an input method. Safari ends a composition first, and only its code tells.
 */
function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

find("form", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  send();
});
input.addEventListener("input", () => setDraft(input.value));
picker.addEventListener("change", () => choose({ model: picker.value }));
think.addEventListener("change", () => choose({ think: think.checked }));
stopButton.addEventListener("click", stopReply);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !document.querySelector("dialog[open]")) stopReply();
});
addEventListener("resize", drawBox);
addEventListener("beforeunload", (event) => {
  if (unsaved().length > 0) event.preventDefault();
});
find("clear", HTMLButtonElement).addEventListener("click", () => {
  open();
  input.focus();
});
find("show-chats", HTMLButtonElement).addEventListener("click", showChats);

// A small screen has no room to spare for the figures.
find("memory", HTMLDetailsElement).open = matchMedia("(min-width: 36rem) and (min-height: 32rem)").matches;
startAttachments(draw);
start({
  changed() {
    draw();
    drawBox();
    drawChats();
  },
  grew: drawSoon,
});
poll(() => {
  if (trouble && server.state !== "up") trouble.sawOutage = true;
  draw();
});
