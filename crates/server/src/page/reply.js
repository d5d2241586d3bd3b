// One request, from its turn's question to the last token.

import { call, chunks, Failure } from "./api.js";
import { count } from "./dom.js";
import * as images from "./images.js";
import { messages } from "./messages.js";
import { modelFor } from "./status.js";
import { questionOf } from "./store.js";

/**
 * @typedef {import("./store.js").Settings} Settings
 * @typedef {import("./store.js").Turn} Turn
 */

/**
 * @param {Settings} settings
 * @param {Turn[]} history
 * @param {import("./store.js").Question} [question]
 * @returns {Promise<object>} The fields of a request that make its prompt.
 */
export async function prompt(settings, history, question) {
  const carried = [...history.flatMap((turn) => turn.images), ...(question?.images ?? [])];
  if (!images.fitOneRequest(carried)) throw new Failure(`its images take more than ${images.MOST_MEGABYTES} MB`, 413);
  const model = modelFor(settings);
  const thinks = model?.thinks ?? true;
  return {
    model: model?.id ?? settings.model,
    messages: await messages(history, question),
    ...(thinks && { chat_template_kwargs: { enable_thinking: settings.think } }),
  };
}

/**
 * Fills in a turn as its reply comes. The turn stays open if this fails.
 * @param {Settings} settings
 * @param {Turn[]} history
 * @param {Turn} turn
 * @param {AbortSignal} signal
 * @param {() => void} grew
 * @returns {Promise<void>}
 */
export async function stream(settings, history, turn, signal, grew) {
  for (const { id, name } of turn.images) {
    if (!(await images.read(id))) throw new Failure(`${name} is not stored in this browser. Attach it again.`, 400);
  }
  const body = {
    ...(await prompt(settings, history, questionOf(turn))),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    return_progress: true,
  };
  const chosen = modelFor(settings);
  if (chosen && chosen.state !== "loaded") {
    turn.note = "Loading the model…";
    grew();
  }
  const response = await call("v1/chat/completions", body, signal);
  turn.note = "Waiting for a free slot…";
  grew();
  let firstTokenAt = 0;
  let isFull = false;
  for await (const { model, choices, usage, prompt_progress: reading } of chunks(response)) {
    signal.throwIfAborted();
    // A server with one model answers to any name.
    turn.model = model ?? turn.model;
    if (reading) {
      turn.tokens = reading.total;
      turn.note = `Reading the prompt: ${count(reading.processed)} of ${count(reading.total)} tokens…`;
    }
    for (const { delta, finish_reason } of choices) {
      firstTokenAt ||= performance.now();
      turn.reasoning += delta.reasoning_content ?? "";
      turn.content += delta.content ?? "";
      turn.note = turn.content ? "Writing…" : "Thinking…";
      isFull ||= finish_reason === "length";
    }
    if (usage) turn.tokens = usage.prompt_tokens + usage.completion_tokens;
    if (usage && choices.length === 0) turn.note = summary(usage, performance.now() - firstTokenAt);
    grew();
  }
  signal.throwIfAborted();
  turn.state = isFull ? "full" : "whole";
}

/**
 * @param {import("./api.js").Usage} usage
 * @param {number} writingMs From the first token to the last.
 * @returns {string}
 */
function summary({ prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details }, writingMs) {
  const rate = (written - 1) / (Math.max(writingMs, 1) / 1000);
  const speed = written > 1 ? ` at ${rate.toFixed(1)} tokens/s` : "";
  return `${count(read)} prompt tokens, ${count(details.cached_tokens)} cached · ${count(written)} in the reply${speed}`;
}
