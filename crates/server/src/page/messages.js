// A chat in OpenAI's form, for a request or an exported file.

import * as images from "./images.js";
import { isBlank, isUnanswered, questionOf } from "./store.js";

/**
 * @typedef {import("./store.js").Question} Question
 * @typedef {{ type: "text", text: string } | { type: "image_url", image_url: { url: string } }} Part
 */

const LOST_IMAGE = "[An image that is no longer stored]";

/**
 * @param {import("./store.js").Turn[]} turns
 * @param {Question} [question] One more, if it is not blank.
 * @returns {Promise<{ role: string, content: string | Part[] }[]>}
 */
export async function messages(turns, question) {
  const list = [];
  for (const turn of turns) {
    list.push({ role: "user", content: await content(questionOf(turn)) });
    if (!isUnanswered(turn)) list.push({ role: "assistant", content: turn.content });
  }
  if (question && !isBlank(question)) list.push({ role: "user", content: await content(question) });
  return list;
}

/**
 * @param {Question} question
 * @returns {Promise<string | Part[]>}
 */
async function content(question) {
  if (question.images.length === 0) return question.text;
  /** @type {Part[]} */
  const parts = [];
  for (const { id } of question.images) {
    const url = await images.read(id);
    parts.push(url ? { type: "image_url", image_url: { url } } : { type: "text", text: LOST_IMAGE });
  }
  if (question.text.trim()) parts.push({ type: "text", text: question.text });
  return parts;
}
