// An image of the user's on screen. Nothing that a model wrote comes here.

import { add } from "./dom.js";
import { read } from "./images.js";
import { following } from "./scroll.js";

/**
 * @param {ParentNode} parent
 * @param {import("./images.js").Image} image
 * @returns {Promise<void>}
 */
export async function addPicture(parent, { id, name }) {
  const frame = add(parent, "span", "picture");
  const url = await read(id);
  if (!url) return following(() => add(frame, "span", "error", `${name} is not stored in this browser.`));
  const picture = Object.assign(new Image(), { src: url, alt: name, title: name });
  // Its height is known only once it has loaded.
  picture.addEventListener("load", () => following(() => {}));
  following(() => frame.append(picture));
}
