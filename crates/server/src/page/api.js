// Calls to the server, and its refusals in words that say what to do.

import { attempt } from "./storage.js";

/**
 * @typedef {{ prompt_tokens: number, completion_tokens: number, prompt_tokens_details: { cached_tokens: number } }} Usage
 * @typedef {{ delta: { content?: string, reasoning_content?: string }, finish_reason: string | null }} Choice
 * @typedef {{ total: number, processed: number }} Reading
 * @typedef {{ model?: string, choices: Choice[], usage?: Usage | null, prompt_progress?: Reading, error?: { message: string } }} Chunk
 */

const KEY = "tare.key";
/** @type {Record<number, string>} */
export const ADVICE = {
  0: "The server could not be reached. See that it is running, then retry.",
  401: "The API key is missing or wrong. Type it in below.",
  413: "the request is larger than the server's --max-body",
  429: "The server was busy with other requests. Wait a moment, then retry.",
  503: "The server is shutting down. Retry once it is back.",
};

export class Failure extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 where no answer came.
   */
  constructor(message, status = 0, code = "") {
    super(message);
    this.status = status;
    this.isTooLong = status === 413 || code === "context_length_exceeded";
  }
}

/**
 * @param {unknown} error
 * @returns {Failure}
 */
export function asFailure(error) {
  return error instanceof Failure ? error : new Failure(`The server's answer could not be read (${error}).`, 500);
}

let key = attempt(() => sessionStorage.getItem(KEY)) ?? "";

/**
 * Keeps it for as long as the tab is open.
 * @param {string} given
 * @returns {void}
 */
export function setKey(given) {
  key = given;
  attempt(() => sessionStorage.setItem(KEY, key));
}

/**
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 * @param {AbortSignal} [signal]
 * @returns {Promise<Response>}
 */
export async function call(path, body, signal) {
  // In this header it leaves `Authorization` to a proxy that has a password of its own.
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const options = { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) };
  // Unlike the document's own address, `location.href` never holds credentials, which `fetch` refuses.
  const response = await fetch(new URL(path, location.href), options).catch(() => {
    throw new Failure(ADVICE[0]);
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = ADVICE[response.status] ?? error?.message ?? `The server answered ${response.status}.`;
  throw new Failure(message, response.status, error?.code);
}

/**
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>} A heartbeat is an empty chunk.
 */
export async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let read; (read = await reader?.read().catch(() => null)) && !read.done; ) {
    const lines = (held + read.value).split("\n");
    held = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith(":")) yield { choices: [] };
      if (!line.startsWith("data: ")) continue;
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure(chunk.error.message, 500);
      yield chunk;
    }
  }
  throw new Failure("The server went away before the reply ended. See that it is running, then retry.");
}
