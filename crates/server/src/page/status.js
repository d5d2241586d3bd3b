// The server's state, models and memory, asked for every second, and the field for its key.

import { asFailure, call, Failure, setKey } from "./api.js";
import { find, setText } from "./dom.js";

/**
 * @typedef {{ slots: number, context_tokens: number, weights_bytes: number, expert_cache_bytes: number, gpu: { weights_bytes: number } | null }} ModelPlan
 * @typedef {{ kv_used_bytes: number, kv_allocated_bytes: number, running: number, waiting: number }} ModelLedger
 * @typedef {{ id: string, plan: ModelPlan, ledger: ModelLedger }} Loaded
 * @typedef {"unloaded" | "waiting" | "loading" | "loaded"} Stage
 * @typedef {{ id: string, state: Stage, chats: boolean, thinks: boolean, vision: boolean, context_tokens: number }} Model
 * @typedef {{ plan: { total_bytes: number }, ledger: { rss_bytes: number | null }, models: Loaded[], offered: Model[] }} Memory
 */

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const state = find("state", HTMLElement);
const figures = find("figures", HTMLElement);
const keyForm = find("key-form", HTMLFormElement);
const keyInput = find("key", HTMLInputElement);
const keyFault = find("key-fault", HTMLElement);

/**
 * As it was last found. `locked` wants a key, and `models` are those that can chat.
 * @type {{ state: "unknown" | "up" | "away" | "locked", models: Model[] }}
 */
export const server = { state: "unknown", models: [] };
/** @type {Date | undefined} */
let lastHeard;
let checksBegun = 0;
let newestAnswered = 0;
let listener = () => {};

/**
 * @param {import("./store.js").Settings} settings
 * @returns {Model | undefined} The chosen model if it is served. Otherwise the first that is loaded, or else the first.
 */
export function modelFor(settings) {
  const chosen = server.models.find(({ id }) => id === settings.model);
  return chosen ?? server.models.find(({ state }) => state === "loaded") ?? server.models[0];
}

/**
 * @param {() => void} checked Told after each look at the server.
 * @returns {Promise<never>}
 */
export async function poll(checked) {
  listener = checked;
  for (;;) {
    await checkServer();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

/** @returns {Promise<void>} */
export async function checkServer() {
  const check = ++checksBegun;
  /** @type {Memory | Failure} */
  const answer = await call("v1/memory", undefined, AbortSignal.timeout(PATIENCE_MS))
    .then((response) => response.json())
    .catch(asFailure);
  // A slow answer to an earlier check, perhaps with an earlier key, is no longer true.
  if (check < newestAnswered) return;
  newestAnswered = check;
  if (answer instanceof Failure) {
    server.state = answer.status === 401 ? "locked" : "away";
    drawStale();
  } else {
    server.state = "up";
    server.models = answer.offered.filter(({ chats }) => chats);
    draw(answer);
  }
  listener();
}

/** @returns {void} */
function drawStale() {
  const isLocked = server.state === "locked";
  const cause = isLocked ? "The server needs its API key." : "The server does not answer.";
  setText(state, lastHeard ? `${cause} These figures are stale, from ${lastHeard.toLocaleTimeString()}.` : cause);
  figures.classList.add("stale");
  if (isLocked && keyForm.hidden) {
    keyForm.hidden = false;
    keyInput.focus();
  }
}

keyForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(keyInput.value.trim());
  keyFault.hidden = true;
  await checkServer();
  if (server.state === "locked") {
    keyFault.hidden = false;
    keyInput.select();
  } else {
    find("prompt", HTMLElement).focus();
  }
});

/**
 * @param {Memory} memory
 * @returns {void}
 */
function draw({ plan, ledger, models, offered }) {
  lastHeard = new Date();
  setText(state, "");
  figures.classList.remove("stale");
  keyForm.hidden = true;
  keyFault.hidden = true;
  const sum = (/** @type {(model: Loaded) => number} */ figure) => models.reduce((all, one) => all + figure(one), 0);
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
  const swapping = find("swapping", HTMLElement);
  swapping.hidden = offered.every(({ state }) => state === "loaded");
  setText(swapping, stages(offered));
}

/**
 * @param {Model[]} offered
 * @returns {string}
 */
function stages(offered) {
  /** @type {[Stage, string][]} */
  const labels = [["loaded", "Loaded"], ["loading", "Loading"], ["waiting", "Waiting for room"]];
  const sentences = labels.flatMap(([stage, label]) => {
    const ids = offered.filter(({ state }) => state === stage).map(({ id }) => id);
    return ids.length > 0 ? [`${label}: ${ids.join(", ")}.`] : [];
  });
  return sentences.join(" ") || "No model is loaded.";
}

/**
 * @param {number} bytes
 * @returns {string}
 */
function size(bytes) {
  const power = [3, 2, 1].find((power) => bytes >= 1000 ** power) ?? 0;
  return `${(bytes / 1000 ** power).toFixed(power && 1)} ${["B", "kB", "MB", "GB"][power]}`;
}
