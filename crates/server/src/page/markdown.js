// Shows a reply as Markdown. The server parses it into a flat list, and the elements are made here.

import { call } from "./api.js";
import { add, addButton } from "./dom.js";

/** @typedef {string | [string, string?] | null} Piece Text; a tag with its one detail; or the end of the last open tag. */

const PAUSE_MS = 120;
const DEEPEST = 64;
const TAGS = new Set("p h3 h4 h5 h6 blockquote pre code ul ol li table tr th td em strong del a br hr".split(" "));

export class Markdown {
  #element;
  #wanted = "";
  /** The text that is shown parsed. What has come since follows it as plain text. */
  #parsed = "";
  #rest = document.createElement("span");
  #isBusy = false;

  /** @param {HTMLElement} element */
  constructor(element) {
    this.#element = element;
    this.#rest.className = "plain";
    element.append(this.#rest);
  }

  /**
   * @param {string} text It only ever grows.
   * @param {(change: () => void) => void} around Makes a change that may move the page.
   * @returns {Promise<void>}
   */
  async show(text, around) {
    this.#wanted = text;
    if (!this.#parsed) this.#rest.textContent = text;
    if (this.#isBusy) return;
    this.#isBusy = true;
    try {
      while (this.#parsed !== this.#wanted) {
        const asked = this.#wanted;
        const pieces = await (await call("markdown", { text: asked })).json();
        around(() => this.#element.replaceChildren(build(pieces)));
        this.#parsed = asked;
        await new Promise((resume) => setTimeout(resume, PAUSE_MS));
      }
    } catch {
      // The server is away, or the text is too long for it. No word is lost.
      this.#rest.textContent = this.#wanted.slice(this.#parsed.length);
      around(() => this.#element.append(this.#rest));
    }
    this.#isBusy = false;
  }
}

/**
 * @param {Piece[]} pieces
 * @returns {DocumentFragment}
 */
function build(pieces) {
  const whole = document.createDocumentFragment();
  /** @type {ParentNode[]} */
  const open = [whole];
  for (const piece of pieces) {
    const parent = open.at(-1) ?? whole;
    if (piece === null) open.pop();
    else if (typeof piece === "string") parent.append(piece);
    else open.push(TAGS.has(piece[0]) && open.length < DEEPEST ? element(parent, ...piece) : parent);
  }
  return whole;
}

/**
 * @param {ParentNode} parent
 * @param {string} tag
 * @returns {HTMLElement}
 */
function element(parent, tag, detail = "") {
  const frame = tag === "pre" || tag === "table" ? add(parent, "div", `${tag}-frame`) : parent;
  const made = add(frame, tag);
  if (tag === "pre") addButton(frame, "Copy", (button) => copy(made, button));
  else if (made instanceof HTMLOListElement) made.start = Number(detail);
  else if (made instanceof HTMLTableCellElement) made.style.textAlign = detail;
  else if (made instanceof HTMLAnchorElement && /^(https?:\/\/|mailto:)/i.test(detail)) {
    Object.assign(made, { href: detail, title: detail, target: "_blank", rel: "noreferrer" });
  }
  return made;
}

/**
 * @param {HTMLElement} code
 * @param {HTMLElement} button
 * @returns {Promise<void>}
 */
async function copy(code, button) {
  try {
    await navigator.clipboard.writeText(code.textContent ?? "");
    button.textContent = "Copied";
  } catch {
    // Over plain HTTP, a page from another machine has no clipboard but this.
    getSelection()?.selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
