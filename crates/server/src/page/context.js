// What fits the model's context, by the server's own count.

import { asFailure, call } from "./api.js";
import { prompt } from "./reply.js";
import { modelFor } from "./status.js";

/**
 * @typedef {import("./store.js").Question} Question
 * @typedef {import("./store.js").Settings} Settings
 * @typedef {import("./store.js").Turn} Turn
 */

/** Turns are left out until the prompt takes no more of the context than this, so that the reply has room. */
const PROMPT_SHARE = 0.75;

/**
 * @param {Settings} settings
 * @param {Turn[]} history
 * @param {Question} [question]
 * @returns {Promise<number>}
 */
export async function countTokens(settings, history, question) {
  const response = await call("tokenize", await prompt(settings, history, question));
  return (await response.json()).count;
}

/**
 * @param {Settings} settings
 * @param {Turn[]} history
 * @param {Question} question
 * @returns {Promise<number>} The share of the context that the prompt takes.
 */
async function share(settings, history, question) {
  try {
    const tokens = await countTokens(settings, history, question);
    return tokens / (modelFor(settings)?.context_tokens ?? 0);
  } catch (error) {
    // It is too much even to count.
    if ([400, 413].includes(asFailure(error).status)) return Infinity;
    throw error;
  }
}

/**
 * @param {Settings} settings
 * @param {Question} question
 * @returns {Promise<boolean>} Whether it fits with no turn before it.
 */
export async function fits(settings, question) {
  return (await share(settings, [], question)) < 1;
}

/**
 * Halves the turns that are sent until the rest fit. A cut costs a new reading of the prompt, so each is a large one.
 * @param {Settings} settings
 * @param {Turn[]} history
 * @param {number} already How many are left out now.
 * @param {Question} question
 * @returns {Promise<number>}
 */
export async function turnsToLeaveOut(settings, history, already, question) {
  let leftOut = already;
  while (leftOut < history.length) {
    leftOut += Math.ceil((history.length - leftOut) / 2);
    if ((await share(settings, history.slice(leftOut), question)) <= PROMPT_SHARE) break;
  }
  return leftOut;
}
