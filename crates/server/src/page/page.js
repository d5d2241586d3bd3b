// The open chat, and what each control does to it.

import { Failure, setKey } from "./api.js";
import { showChats } from "./chats.js";
import { add, addButton, count, find, setText } from "./dom.js";
import { drawChat, drawTurn, following } from "./log.js";
import { stream } from "./reply.js";
import { markStale, poll } from "./status.js";
import * as store from "./store.js";

/**
 * @typedef {import("./store.js").Chat} Chat
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {Record<string, () => void>} Actions
 */

const SAVE_MS = 1000;
const input = find("prompt", HTMLTextAreaElement);
const picker = find("model", HTMLSelectElement);
const think = find("think", HTMLInputElement);
const notice = find("notice", HTMLElement);
const stop = find("stop", HTMLButtonElement);

let chat = store.current();
/** @type {import("./status.js").Model[]} */
let models = [];
/** @type {{ turn: Turn, controller: AbortController } | null} */
let running = null;

/** @returns {boolean} Whether the browser took it. */
function save() {
  const isKept = store.write(chat);
  if (!isKept && !store.isEmpty(chat)) {
    tell("The browser has no room to keep this chat. Export it, or delete others.", { Chats: listChats });
  }
  return isKept;
}

/**
 * @param {string} words None clears the notice.
 * @param {Actions} actions
 * @returns {void}
 */
function tell(words, actions = {}) {
  following(() => {
    notice.hidden = !words;
    notice.replaceChildren();
    if (words) add(notice, "p", "error", words);
    for (const [name, act] of Object.entries(actions)) addButton(notice, name, act);
  });
}

/** @returns {void} */
function drawControls() {
  const ids = models.length ? models.map(({ id }) => id) : [chat.model].filter(Boolean);
  if (JSON.stringify(ids) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...ids.map((id) => new Option(id, id)));
  }
  if (!ids.includes(chat.model)) chat.model = ids[0] ?? "";
  if (picker.value !== chat.model) picker.value = chat.model;
  const model = models.find(({ id }) => id === chat.model);
  find("think-label", HTMLElement).hidden = !model?.thinks;
  think.checked = chat.think;
  const limit = model?.plan.context_tokens;
  const tokens = limit ? `${count(Math.min(chat.tokens, limit))} of ${count(limit)}` : count(chat.tokens);
  setText(find("context", HTMLElement), `This chat: ${tokens} tokens.`);
  stop.hidden = !running;
  // A disabled button would swallow a second click, and the focus with it.
  find("send", HTMLButtonElement).ariaDisabled = String(Boolean(running));
}

/** @returns {void} */
function fitBox() {
  following(() => {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
  });
}

/** @returns {void} */
function draw() {
  if (input.value !== chat.draft) input.value = chat.draft;
  fitBox();
  drawControls();
  drawChat(chat);
}

/**
 * Ends the open turn early. With no reply at all, its question goes back to the box, so that the screen shows only what
 * the model has seen.
 * @param {Turn} turn
 * @param {string} note
 * @returns {boolean} Whether the turn stays.
 */
function cutShort(turn, note) {
  if (turn.content || turn.reasoning) {
    Object.assign(turn, { state: "cut", note });
    return true;
  }
  chat.turns.pop();
  chat.draft = [turn.question, chat.draft].filter(Boolean).join("\n\n");
  return false;
}

/** @returns {void} */
function halt() {
  if (!running) return;
  running.controller.abort();
  cutShort(running.turn, "Stopped");
  running = null;
  save();
  draw();
  input.focus();
}

/**
 * @param {string} question
 * @param {Turn} [replaced] It comes back if no new reply does.
 * @returns {Promise<void>}
 */
async function ask(question, replaced) {
  /** @type {Turn} */
  const turn = { question, content: "", reasoning: "", model: chat.model, note: "Sending…", state: "open" };
  const controller = new AbortController();
  const tokensBefore = chat.tokens;
  running = { turn, controller };
  chat.turns.push(turn);
  chat.updated = Date.now();
  tell("");
  save();
  draw();
  let savedAt = Date.now();
  let frame = 0;
  const changed = () => {
    // Tokens may come faster than the screen can be laid out.
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      drawTurn(turn);
      drawControls();
    });
    if (Date.now() - savedAt < SAVE_MS) return;
    savedAt = Date.now();
    save();
  };
  const thinks = models.find(({ id }) => id === chat.model)?.thinks ?? true;
  const failure = await stream(chat, turn, { thinks, signal: controller.signal, changed }).catch((error) => error);
  if (controller.signal.aborted) return;
  running = null;
  if (failure && !turn.content && !turn.reasoning) chat.tokens = tokensBefore;
  if (failure && replaced && !turn.content && !turn.reasoning) {
    chat.turns.splice(-1, 1, replaced);
    explain(failure, true);
  } else if (failure) {
    explain(failure, cutShort(turn, "Cut short"));
  } else if (turn.state === "full") {
    const earlier = chat.turns.length - 1 - chat.first;
    tell("The context is full, so the reply was cut.", waysOn(earlier, retry));
  }
  save();
  draw();
}

/**
 * @param {Error} failure
 * @param {boolean} turnStays
 * @returns {void}
 */
function explain(failure, turnStays) {
  const again = turnStays ? retry : send;
  const status = failure instanceof Failure ? failure.status : undefined;
  if (status === 0 || status === 401) markStale(status === 401);
  if (failure instanceof Failure && failure.code === "context_length_exceeded") {
    const earlier = chat.turns.length - Number(turnStays) - chat.first;
    const cure = earlier > 0 ? "This chat has outgrown the context" : "Shorten the text, which is more than the context holds";
    tell(`${cure} (${failure.message}).`, waysOn(earlier, again));
  } else {
    tell(failure.message, { Retry: again });
  }
}

/**
 * @param {number} earlier The turns that are sent before the last question.
 * @param {() => void} again
 * @returns {Actions}
 */
function waysOn(earlier, again) {
  const leaveOut = () => {
    chat.first += Math.ceil(earlier / 2);
    again();
  };
  return earlier > 0 ? { "Leave out the oldest turns": leaveOut, Retry: again } : { Retry: again };
}

/** @returns {void} */
function send() {
  input.focus();
  const question = chat.draft;
  if (running || !question.trim()) return;
  chat.draft = "";
  ask(question);
}

/** @returns {void} */
function retry() {
  input.focus();
  const last = running ? undefined : chat.turns.pop();
  if (last) ask(last.question, last);
}

/**
 * @param {Chat} other
 * @returns {void}
 */
function open(other) {
  if (other === chat) return input.focus();
  halt();
  if (store.isEmpty(chat)) store.remove(chat);
  else if (store.read(chat.id)?.updated !== chat.updated && !confirm("This chat could not be kept. Leave it?")) return;
  tell("");
  take(other);
  save();
  input.focus();
}

/**
 * @param {Chat} stored Its last reply may have been under way when its page was left.
 * @returns {void}
 */
function take(stored) {
  chat = stored;
  const last = chat.turns.at(-1);
  if (last?.state === "open") cutShort(last, "Cut short");
  draw();
}

/** @returns {void} */
function listChats() {
  const remove = (/** @type {Chat} */ unwanted) => {
    if (unwanted.id === chat.id) {
      halt();
      take(store.fresh(chat));
      tell("");
    }
    store.remove(unwanted);
    save();
  };
  showChats(chat, { open, remove });
}

find("form", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
input.addEventListener("input", () => {
  chat.draft = input.value;
  fitBox();
  save();
});
for (const control of [picker, think]) {
  control.addEventListener("change", () => {
    Object.assign(chat, { model: picker.value, think: think.checked });
    drawControls();
    save();
  });
}
find("key-form", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(find("key", HTMLInputElement).value.trim());
  input.focus();
});
stop.addEventListener("click", halt);
addEventListener("keydown", ({ key }) => key === "Escape" && !document.querySelector("dialog[open]") && halt());
addEventListener("pagehide", halt);
addEventListener("resize", fitBox);
find("clear", HTMLButtonElement).addEventListener("click", () => open(store.fresh(chat)));
find("show-chats", HTMLButtonElement).addEventListener("click", listChats);
// Two tabs on one chat would otherwise write over each other's turns.
store.watch((id) => {
  const changed = id === chat.id && !running ? store.read(id) : undefined;
  if (changed && changed.turns.at(-1)?.state !== "open") take(changed);
});

// A small screen has no room to spare for the figures.
find("memory", HTMLDetailsElement).open = matchMedia("(min-width: 36rem) and (min-height: 32rem)").matches;
take(chat);
poll((served, isBack) => {
  models = served;
  drawControls();
  if (isBack) drawChat(chat);
});
