// A chat and a memory bar. Whatever the model or the user wrote enters the page as a text node, never as markup.

/**
 * @typedef {{ role: string, content: string }} Message
 * @typedef {{ prompt_tokens: number, completion_tokens: number, prompt_tokens_details: { cached_tokens: number } }} Usage
 * @typedef {{ delta: { content?: string, reasoning_content?: string }, finish_reason: string | null }} Choice
 * @typedef {{ choices: Choice[], usage: Usage | null, error?: { message: string } }} Chunk
 * @typedef {{ slots: number, weights_bytes: number, gpu: { weights_bytes: number } | null }} ModelPlan
 * @typedef {{ kv_used_bytes: number, kv_allocated_bytes: number, running: number, waiting: number }} ModelLedger
 * @typedef {{ id: string, plan: ModelPlan, ledger: ModelLedger }} Model
 * @typedef {{ plan: { total_bytes: number }, ledger: { rss_bytes: number | null }, models: Model[] }} Memory
 */

const POLL_MS = 1000;

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

const log = find("log", HTMLElement);
const form = find("form", HTMLFormElement);
const input = find("prompt", HTMLTextAreaElement);
const send = find("send", HTMLButtonElement);
const model = find("model", HTMLSelectElement);

/** @type {Message[]} */
let messages = [];
/** @type {AbortController | null} */
let running = null;

/**
 * @param {HTMLElement} parent
 * @param {string} tag
 * @param {string} className
 * @returns {HTMLElement}
 */
function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

/**
 * @param {string} path
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
async function call(path, options) {
  // Unlike the document's own address, `location.href` never holds credentials, which `fetch` refuses.
  const response = await fetch(new URL(path, location.href), options);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

/**
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>}
 */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let read; (read = await reader?.read()) && !read.done; ) {
    const lines = (held + read.value).split("\n");
    held = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the connection closed before the reply ended");
}

/**
 * @param {string} question
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
async function ask(question, signal) {
  const history = messages;
  const asked = { role: "user", content: question };
  add(log, "article", "user", question);
  const reply = add(log, "article", "assistant");
  const thinking = add(reply, "details", "");
  thinking.hidden = true;
  add(thinking, "summary", "", "Thinking");
  const [reasoning, content, note] = [add(thinking, "div", ""), add(reply, "div", "content"), add(reply, "p", "aside", "…")];
  log.scrollTop = log.scrollHeight;
  const body = JSON.stringify({
    model: model.value || null,
    messages: [...history, asked],
    stream: true,
    stream_options: { include_usage: true },
    chat_template_kwargs: { enable_thinking: find("think", HTMLInputElement).checked },
  });
  try {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
    let ending = "";
    for await (const { choices, usage, error } of chunks(await call("v1/chat/completions", options))) {
      if (error) throw new Error(error.message);
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      for (const { delta, finish_reason } of choices) {
        reasoning.append(delta.reasoning_content ?? "");
        content.append(delta.content ?? "");
        if (delta.reasoning_content) thinking.hidden = false;
        if (finish_reason === "length") ending = "The context is full. ";
      }
      if (usage) {
        const prompt = `${usage.prompt_tokens} prompt tokens, ${usage.prompt_tokens_details.cached_tokens} cached`;
        note.textContent = `${ending}${prompt}; ${usage.completion_tokens} in the reply`;
      }
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    note.textContent = signal.aborted ? "Stopped" : error instanceof Error ? error.message : String(error);
    note.classList.toggle("error", !signal.aborted);
  }
  // A question that got no answer would only be refused again.
  if (content.textContent) history.push(asked, { role: "assistant", content: content.textContent });
}

/**
 * @param {number} bytes
 * @returns {string}
 */
function size(bytes) {
  const power = [3, 2, 1].find((power) => bytes >= 1000 ** power) ?? 0;
  return `${(bytes / 1000 ** power).toFixed(power && 1)} ${["B", "kB", "MB", "GB"][power]}`;
}

/**
 * @param {Memory} memory
 * @returns {void}
 */
function draw({ plan, ledger, models }) {
  if (models.map(({ id }) => id).join() !== [...model.options].map(({ value }) => value).join()) {
    model.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  }
  const sum = (/** @type {(model: Model) => number} */ figure) => models.reduce((all, one) => all + figure(one), 0);
  const weights = sum(({ plan }) => plan.weights_bytes + (plan.gpu?.weights_bytes ?? 0));
  const used = sum(({ ledger }) => ledger.kv_used_bytes);
  const reserved = sum(({ ledger }) => ledger.kv_allocated_bytes);
  for (const [name, bytes] of Object.entries({ weights, used, reserved })) {
    find(name, HTMLElement).textContent = size(bytes);
    // The cache in use is part of the cache reserved.
    find(`${name}-bar`, HTMLElement).style.flexGrow = String(name === "reserved" ? reserved - used : bytes);
  }
  const slots = `${sum(({ ledger }) => ledger.running)} of ${sum(({ plan }) => plan.slots)} slots busy`;
  const measured = ledger.rss_bytes === null ? "" : `, ${size(ledger.rss_bytes)} measured`;
  find("load", HTMLElement).textContent =
    `${slots}, ${sum(({ ledger }) => ledger.waiting)} waiting. Main memory: ${size(plan.total_bytes)} planned${measured}.`;
}

/** @returns {Promise<void>} */
async function poll() {
  try {
    draw(await (await call("v1/memory")).json());
  } catch {
    find("load", HTMLElement).textContent = "The server does not answer.";
  }
  setTimeout(poll, POLL_MS);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const question = input.value;
  if (!question.trim()) return;
  [input.value, send.textContent, running] = ["", "Stop", new AbortController()];
  await ask(question, running.signal);
  [send.textContent, running] = ["Send", null];
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

find("clear", HTMLButtonElement).addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  input.focus();
});

poll();
