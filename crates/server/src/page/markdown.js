// Shows a reply as Markdown. The server parses it into a flat list, and the elements are made here.

import { asFailure, call } from "./api.js";
import { add, addCopyButton, patch } from "./dom.js";
import { following } from "./scroll.js";
import { server } from "./status.js";

/** @typedef {string | [string, string?] | null} Piece Text; a tag with its one detail; or the end of the last open tag. */

const PAUSE_MS = 120;
const ON_THE_WEB = /^(https?:\/\/|mailto:)/i;
const TAGS = new Set("p h3 h4 h5 h6 blockquote pre code ul ol li table tr th td em strong del a br hr".split(" "));

export class Markdown {
  #element;
  #text = "";
  /** The pieces of the text's first `#parsedLength` units. */
  #pieces = /** @type {Piece[]} */ ([]);
  #parsedLength = 0;
  #isRaw = false;
  #isParsing = false;
  #isTooLong = false;
  /** Whether the text after the parsed part is shown as it is, since no parse of it can be counted on. */
  #showsRest = true;

  /** @param {HTMLElement} element */
  constructor(element) {
    this.#element = element;
  }

  /**
   * @param {string} text It only ever grows.
   * @returns {void}
   */
  show(text) {
    const hasGrown = text.length > this.#text.length;
    if (hasGrown) this.#text = text;
    const canParse = !this.#isTooLong && server.state === "up";
    this.#showsRest ||= !canParse;
    if (hasGrown && (this.#showsRest || this.#isRaw)) this.#draw();
    if (canParse && !this.#isParsing) this.#parse();
  }

  /** @returns {boolean} Whether the text is now shown as it was written. */
  toggleRaw() {
    this.#isRaw = !this.#isRaw;
    this.#draw();
    return this.#isRaw;
  }

  /** @returns {Promise<void>} */
  async #parse() {
    this.#isParsing = true;
    try {
      while (this.#parsedLength < this.#text.length) {
        const text = this.#text;
        this.#pieces = await (await call("markdown", { text })).json();
        this.#parsedLength = text.length;
        this.#showsRest = false;
        following(() => this.#draw());
        await new Promise((resume) => setTimeout(resume, PAUSE_MS));
      }
    } catch (error) {
      this.#isTooLong = [400, 413].includes(asFailure(error).status);
      this.#showsRest = true;
      following(() => this.#draw());
    }
    this.#isParsing = false;
  }

  /** @returns {void} */
  #draw() {
    const wanted = build(this.#isRaw ? [] : this.#pieces);
    if (this.#isRaw) wanted.append(this.#text);
    else if (this.#showsRest) wanted.append(this.#text.slice(this.#parsedLength));
    wanted.normalize();
    patch(this.#element, wanted);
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
    else open.push(TAGS.has(piece[0]) ? element(parent, ...piece) : parent);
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
  if (tag === "pre") addCopyButton(frame, "Copy", () => made.textContent ?? "");
  else if (made instanceof HTMLOListElement) made.start = Number(detail);
  else if (made instanceof HTMLLIElement && detail) made.style.listStyleType = JSON.stringify(`${detail} `);
  else if (made instanceof HTMLTableCellElement) made.style.textAlign = detail;
  else if (made instanceof HTMLAnchorElement) {
    made.title = detail;
    if (ON_THE_WEB.test(detail)) Object.assign(made, { href: detail, target: "_blank", rel: "noreferrer" });
  }
  return made;
}
