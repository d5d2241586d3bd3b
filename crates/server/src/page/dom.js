// Whatever the model or the user wrote enters the page as a text node, never as markup.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @param {ParentNode} parent
 * @param {string} tag
 * @returns {HTMLElement}
 */
export function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

/**
 * @param {ParentNode} parent
 * @param {string} name
 * @param {(button: HTMLElement) => void} act
 * @returns {HTMLElement}
 */
export function addButton(parent, name, act) {
  const button = add(parent, "button", "", name);
  button.addEventListener("click", () => act(button));
  return button;
}

/**
 * @param {ParentNode} parent
 * @param {string} name
 * @param {() => string} text
 * @returns {HTMLElement}
 */
export function addCopyButton(parent, name, text) {
  return addButton(parent, name, async (button) => {
    button.textContent = (await copy(text())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = name), 2000);
  });
}

/**
 * @param {string} text
 * @returns {Promise<boolean>} Whether the browser allowed it.
 */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, a page from another machine has no clipboard but this.
    const holder = document.body.appendChild(document.createElement("textarea"));
    holder.value = text;
    holder.select();
    const isCopied = document.execCommand("copy");
    holder.remove();
    return isCopied;
  }
}

/**
 * Leaves the text that an element has already, so that a selection in it lasts.
 * @param {HTMLElement} element
 * @param {string} text
 * @returns {void}
 */
export function setText(element, text) {
  if (element.firstChild instanceof Text) patchText(element.firstChild, text);
  else if (text) element.textContent = text;
}

/**
 * @param {Text} node
 * @param {string} text
 * @returns {void}
 */
function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  node.replaceData(same, old.length - same, text.slice(same));
}

/**
 * Gives a node the children of another by the least change, so that selections, clicks and scroll positions last.
 * @param {Node} shown
 * @param {Node} wanted It loses the children that are used.
 * @returns {void}
 */
export function patch(shown, wanted) {
  const olds = Array.from(shown.childNodes);
  const news = Array.from(wanted.childNodes);
  for (const [index, child] of news.entries()) {
    const old = olds[index];
    if (!old) shown.appendChild(child);
    else if (old instanceof Text && child instanceof Text) patchText(old, child.data);
    // A button's words are its own to change.
    else if (old instanceof HTMLButtonElement || old.isEqualNode(child)) continue;
    else if (old.cloneNode().isEqualNode(child.cloneNode())) patch(old, child);
    else old.replaceWith(child);
  }
  for (const old of olds.slice(news.length)) old.remove();
}

/**
 * @param {number} value
 * @returns {string}
 */
export function count(value) {
  return value.toLocaleString("en");
}
