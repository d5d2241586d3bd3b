// One request, from its turn's question to the last token.

import { call, chunks } from "./api.js";
import { count } from "./dom.js";
import { messages } from "./store.js";

/**
 * Fills in the chat's last turn as the reply comes. The turn stays open if this fails.
 * @param {import("./store.js").Chat} chat
 * @param {import("./store.js").Turn} turn
 * @param {{ thinks: boolean, signal: AbortSignal, changed: () => void }} options
 * @returns {Promise<void>}
 */
export async function stream(chat, turn, { thinks, signal, changed }) {
  const body = {
    model: chat.model || null,
    messages: messages(chat.turns.slice(chat.first)),
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
    ...(thinks && { chat_template_kwargs: { enable_thinking: chat.think } }),
  };
  const response = await call("v1/chat/completions", body, signal);
  turn.note = "Waiting for a free slot…";
  changed();
  let firstTokenAt = 0;
  let isFull = false;
  for await (const { choices, usage, prompt_progress: reading } of chunks(response)) {
    if (reading) {
      chat.tokens = reading.total;
      turn.note = `Reading the prompt: ${count(reading.processed)} of ${count(reading.total)} tokens…`;
    }
    for (const { delta, finish_reason } of choices) {
      firstTokenAt ||= performance.now();
      turn.reasoning += delta.reasoning_content ?? "";
      turn.content += delta.content ?? "";
      turn.note = turn.content ? "Writing…" : "Thinking…";
      isFull ||= finish_reason === "length";
    }
    if (usage) {
      const { prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details } = usage;
      const rate = (written - 1) / (Math.max(performance.now() - firstTokenAt, 1) / 1000);
      const speed = written > 1 ? ` at ${rate.toFixed(1)} tokens/s` : "";
      turn.note = `${count(read)} prompt tokens, ${count(details.cached_tokens)} cached · ${count(written)} in the reply${speed}`;
      chat.tokens = read + written;
    }
    changed();
  }
  turn.state = isFull ? "full" : "whole";
}
