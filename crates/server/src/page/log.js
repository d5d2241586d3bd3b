// The conversation on screen.

import { chat, isBusy, putBack, showOtherReply } from "./conversation.js";
import { add, addButton, addCopyButton, find, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { addPicture } from "./picture.js";
import { showEnd } from "./scroll.js";
import { leftOut } from "./store.js";

/** @typedef {import("./store.js").Turn} Turn */

const log = find("log", HTMLElement);
/** @type {Map<string, TurnView>} */
const views = new Map();
let drawnChatId = "";

/** @returns {void} */
export function drawChat() {
  // Each reply to a question has a view of its own, so a view's text only grows.
  const keys = chat.turns.map(({ id, asked }) => `${chat.id} ${id} ${asked}`);
  for (const [key, view] of views) {
    if (keys.includes(key)) continue;
    view.element.remove();
    views.delete(key);
  }
  const isChatBusy = isBusy();
  for (const [index, turn] of chat.turns.entries()) {
    const view = views.get(keys[index]) ?? new TurnView(turn);
    views.set(keys[index], view);
    if (!view.element.isConnected) log.insertBefore(view.element, log.children[index] ?? null);
    view.draw(turn, index, isChatBusy);
  }
  if (drawnChatId !== chat.id) showEnd();
  drawnChatId = chat.id;
}

class TurnView {
  element = document.createElement("section");
  #turn;
  #boundary;
  #putBack;
  #thinking;
  #reasoning;
  #content;
  #note;
  #textTools;
  #other;

  /** @param {Turn} turn */
  constructor(turn) {
    this.#turn = turn;
    this.#boundary = add(this.element, "div", "boundary row");
    add(this.#boundary, "span", "", "The model no longer sees what is above this line.");
    this.#putBack = addButton(this.#boundary, "Put them back", putBack);
    const question = add(this.element, "article", "user plain");
    if (turn.images.length > 0) {
      const pictures = add(question, "div", "pictures");
      for (const image of turn.images) addPicture(pictures, image);
    }
    question.append(turn.question);

    const reply = add(this.element, "article", "assistant");
    this.#thinking = add(reply, "details");
    add(this.#thinking, "summary", "", "Thinking");
    this.#reasoning = add(this.#thinking, "div", "plain");
    this.#content = new Markdown(add(reply, "div", "content"));
    this.#note = add(reply, "p", "aside");

    const tools = add(reply, "div", "tools row");
    this.#textTools = [
      addCopyButton(tools, "Copy reply", () => this.#turn.content),
      addButton(tools, "Show raw", (button) => {
        button.textContent = this.#content.toggleRaw() ? "Show formatted" : "Show raw";
      }),
    ];
    this.#other = addButton(tools, "Other reply", () => showOtherReply(turn.id));
  }

  /**
   * @param {Turn} turn
   * @param {number} index
   * @param {boolean} isChatBusy
   * @returns {void}
   */
  draw(turn, index, isChatBusy) {
    this.#turn = turn;
    this.element.classList.toggle("left-out", index < leftOut(chat));
    this.#boundary.hidden = index === 0 || index !== leftOut(chat);
    this.#putBack.hidden = isChatBusy;
    this.#thinking.hidden = !turn.reasoning;
    setText(this.#reasoning, turn.reasoning);
    this.#content.show(turn.content);
    const mark = turn.state === "full" ? "Cut short: the context was full" : "";
    setText(this.#note, [turn.model, turn.note, mark].filter(Boolean).join(" · "));
    for (const button of this.#textTools) button.hidden = !turn.content;
    this.#other.hidden = isChatBusy || turn.others.length === 0;
  }
}
