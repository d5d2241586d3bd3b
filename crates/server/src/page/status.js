// The server's models and memory, asked for every second.

import { call, Failure } from "./api.js";
import { find, setText } from "./dom.js";

/**
 * @typedef {{ slots: number, context_tokens: number, weights_bytes: number, expert_cache_bytes: number, gpu: { weights_bytes: number } | null }} ModelPlan
 * @typedef {{ kv_used_bytes: number, kv_allocated_bytes: number, running: number, waiting: number }} ModelLedger
 * @typedef {{ id: string, chats: boolean, thinks: boolean, plan: ModelPlan, ledger: ModelLedger }} Model
 * @typedef {{ plan: { total_bytes: number }, ledger: { rss_bytes: number | null }, models: Model[] }} Memory
 */

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const state = find("state", HTMLElement);
const figures = find("figures", HTMLElement);
const keyForm = find("key-form", HTMLFormElement);
/** @type {Date | undefined} */
let lastHeard;

/**
 * @param {(models: Model[], isBack: boolean) => void} listener Told of the models that can chat.
 * @returns {Promise<never>}
 */
export async function poll(listener) {
  for (;;) {
    try {
      /** @type {Memory} */
      const memory = await (await call("v1/memory", undefined, AbortSignal.timeout(PATIENCE_MS))).json();
      const isBack = figures.classList.contains("stale");
      draw(memory);
      listener(memory.models.filter(({ chats }) => chats), isBack);
    } catch (error) {
      markStale(error instanceof Failure && error.status === 401);
    }
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

/**
 * @param {boolean} needsKey
 * @returns {void}
 */
export function markStale(needsKey) {
  const cause = needsKey ? "The server needs its API key." : "The server does not answer.";
  setText(state, lastHeard ? `${cause} These figures are stale, from ${lastHeard.toLocaleTimeString()}.` : cause);
  figures.classList.add("stale");
  if (needsKey && keyForm.hidden) {
    keyForm.hidden = false;
    find("key", HTMLInputElement).focus();
  }
}

/**
 * @param {Memory} memory
 * @returns {void}
 */
function draw({ plan, ledger, models }) {
  lastHeard = new Date();
  setText(state, "");
  figures.classList.remove("stale");
  keyForm.hidden = true;
  const sum = (/** @type {(model: Model) => number} */ figure) => models.reduce((all, one) => all + figure(one), 0);
  const weights = sum(({ plan }) => plan.weights_bytes + plan.expert_cache_bytes + (plan.gpu?.weights_bytes ?? 0));
  const used = sum(({ ledger }) => ledger.kv_used_bytes);
  const reserved = sum(({ ledger }) => ledger.kv_allocated_bytes);
  for (const [name, bytes] of Object.entries({ weights, used, reserved })) {
    setText(find(name, HTMLElement), size(bytes));
    // The cache in use is part of the cache reserved.
    find(`${name}-bar`, HTMLElement).style.flexGrow = String(name === "reserved" ? reserved - used : bytes);
  }
  const slots = `${sum(({ ledger }) => ledger.running)} of ${sum(({ plan }) => plan.slots)} slots busy`;
  const measured = ledger.rss_bytes === null ? "" : `, ${size(ledger.rss_bytes)} measured`;
  const memory = `Main memory: ${size(plan.total_bytes)} planned${measured}.`;
  setText(find("load", HTMLElement), `${slots}, ${sum(({ ledger }) => ledger.waiting)} waiting. ${memory}`);
}

/**
 * @param {number} bytes
 * @returns {string}
 */
function size(bytes) {
  const power = [3, 2, 1].find((power) => bytes >= 1000 ** power) ?? 0;
  return `${(bytes / 1000 ** power).toFixed(power && 1)} ${["B", "kB", "MB", "GB"][power]}`;
}
