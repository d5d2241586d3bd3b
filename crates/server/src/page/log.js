// The conversation on screen.

import { add, find, setText } from "./dom.js";
import { Markdown } from "./markdown.js";

/**
 * @typedef {import("./store.js").Chat} Chat
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {{ whole: HTMLElement, thinking: HTMLElement, reasoning: HTMLElement, content: Markdown, note: HTMLElement }} View
 */

/** A reader who is this near the end is kept at the end. */
const FOLLOWING_PIXELS = 40;
const log = find("log", HTMLElement);
/** @type {Map<Turn, View>} */
const views = new Map();

/**
 * Brings the screen in line with a chat.
 * @param {Chat} chat
 * @returns {void}
 */
export function drawChat(chat) {
  const turns = new Set(chat.turns);
  for (const [turn, view] of views) {
    if (turns.has(turn)) continue;
    view.whole.remove();
    views.delete(turn);
  }
  const hasNew = views.size < turns.size;
  for (const [index, turn] of chat.turns.entries()) {
    const view = views.get(turn) ?? addView(turn);
    view.whole.classList.toggle("left-out", index < chat.first);
    view.whole.classList.toggle("first-sent", index > 0 && index === chat.first);
    drawTurn(turn);
  }
  if (hasNew) log.scrollTop = log.scrollHeight;
}

/**
 * @param {Turn} turn
 * @returns {void}
 */
export function drawTurn(turn) {
  const view = views.get(turn);
  if (!view) return;
  following(() => {
    view.thinking.hidden = !turn.reasoning;
    view.reasoning.append(turn.reasoning.slice(view.reasoning.textContent?.length));
    view.content.show(turn.content, following);
    setText(view.note, [turn.model, turn.note].filter(Boolean).join(" · "));
  });
}

/**
 * @param {Turn} turn
 * @returns {View}
 */
function addView(turn) {
  const whole = add(log, "section");
  add(whole, "article", "user plain", turn.question);
  const reply = add(whole, "article", "assistant");
  const thinking = add(reply, "details");
  add(thinking, "summary", "", "Thinking");
  const reasoning = add(thinking, "div", "plain");
  const content = new Markdown(add(reply, "div", "content"));
  const view = { whole, thinking, reasoning, content, note: add(reply, "p", "aside") };
  views.set(turn, view);
  return view;
}

/**
 * @param {() => void} change
 * @returns {void}
 */
export function following(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOWING_PIXELS;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}
