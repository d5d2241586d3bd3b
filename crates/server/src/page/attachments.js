// The images of the unsent message: choosing, pasting and dropping them, and their thumbnails.

import { attach, chat, detach, position } from "./conversation.js";
import { addButton, find, setText } from "./dom.js";
import { dataUrl, imageType } from "./image-file.js";
import { fitOneRequest, MOST_MEGABYTES } from "./images.js";
import { addPicture } from "./picture.js";
import { modelFor } from "./status.js";

const input = find("prompt", HTMLElement);
const button = find("attach", HTMLButtonElement);
const chooser = find("files", HTMLInputElement);
const list = find("attachments", HTMLElement);
/** @type {Map<string, HTMLElement>} */
const thumbnails = new Map();

/**
 * Files are taken one batch after another, so that they keep their order.
 * @type {Promise<void> | null}
 */
export let attaching = null;
/** Why the latest files were not taken, and the `situation` in which that was so. */
let refused = { words: "", situation: "" };
let listener = () => {};

/**
 * @param {() => void} changed Told when `refusal` has changed.
 * @returns {void}
 */
export function startAttachments(changed) {
  listener = changed;
  button.addEventListener("click", () => {
    if (blindness()) refuse([blindness()]);
    else chooser.click();
  });
  chooser.addEventListener("change", () => {
    take(Array.from(chooser.files ?? []));
    // Otherwise choosing the same file again would be no change.
    chooser.value = "";
  });
  addEventListener("paste", (event) => {
    const data = event.clipboardData;
    if (!data?.files.length) return;
    // An office program adds a picture of the text that was copied from it.
    if (data.types.includes("text/html") && data.getData("text/plain").trim()) return;
    event.preventDefault();
    take(Array.from(data.files));
  });
  addEventListener("dragover", (event) => {
    if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (!event.dataTransfer?.files.length) return;
    // The browser would leave the page to show the file.
    event.preventDefault();
    take(Array.from(event.dataTransfer.files));
  });
}

/** @returns {string} What to say if the chat's model is known not to see. */
export function blindness() {
  const model = modelFor(chat.settings);
  return model?.vision === false ? `${model.id} cannot see images.` : "";
}

/** @returns {string} It changes with the chat, its last question, its model, and the images in the box. */
function situation() {
  return `${position()} ${modelFor(chat.settings)?.id} ${chat.draftImages.length}`;
}

/** @returns {string} Why the latest files were not taken, until the user has moved on. */
export function refusal() {
  if (refused.situation !== situation()) refused.words = "";
  return refused.words;
}

/**
 * @param {string[]} reasons
 * @returns {void}
 */
function refuse(reasons) {
  refused = { words: reasons.join(" "), situation: situation() };
  listener();
}

/**
 * @param {File[]} files
 * @returns {Promise<void>}
 */
async function take(files) {
  input.focus();
  if (blindness()) return refuse([blindness()]);
  const batch = takeAfter(attaching, files);
  attaching = batch;
  await batch;
  if (attaching === batch) attaching = null;
}

/**
 * @param {Promise<void> | null} earlier
 * @param {File[]} files
 * @returns {Promise<void>}
 */
async function takeAfter(earlier, files) {
  const chatId = chat.id;
  await earlier;
  const reasons = [];
  for (const file of files) {
    const fault = await takeFile(file, chatId).catch(() => "it could not be read");
    if (fault) reasons.push(`${file.name} was not attached: ${fault}.`);
  }
  refuse(reasons);
}

/**
 * @param {File} file
 * @param {string} chatId The chat that it was given to.
 * @returns {Promise<string | undefined>} Why it was not taken.
 */
async function takeFile(file, chatId) {
  const type = await imageType(file);
  if (!type) return "it is not a PNG, JPEG, WebP or GIF image";
  const image = { name: file.name || "Image", bytes: file.size };
  if (!fitOneRequest([...chat.draftImages, image])) return `a message's images may take ${MOST_MEGABYTES} MB in all`;
  const url = await dataUrl(file, type);
  if (chat.id !== chatId) return "another chat was opened";
  await attach(image, url);
  return undefined;
}

/** @returns {void} */
export function drawAttachments() {
  // Unlike a disabled button, this one can be reached, and says why it does nothing.
  button.ariaDisabled = String(Boolean(blindness()));
  button.title = blindness() || "Choose an image. You can also paste or drop one.";
  for (const [id, thumbnail] of thumbnails) {
    if (chat.draftImages.some((image) => image.id === id)) continue;
    thumbnail.remove();
    thumbnails.delete(id);
  }
  for (const [index, image] of chat.draftImages.entries()) {
    if (thumbnails.has(image.id)) continue;
    const thumbnail = document.createElement("li");
    addPicture(thumbnail, image);
    addButton(thumbnail, "×", () => {
      input.focus();
      detach(image.id);
    }).ariaLabel = `Remove ${image.name}`;
    thumbnails.set(image.id, list.insertBefore(thumbnail, list.children[index] ?? null));
  }
  list.hidden = thumbnails.size === 0;
  const names = chat.draftImages.map(({ name }) => name).join(", ");
  setText(find("attached", HTMLElement), names && `Attached: ${names}`);
}
