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
 * @returns {void}
 */
export function addButton(parent, name, act) {
  const button = add(parent, "button", "", name);
  button.addEventListener("click", () => act(button));
}

/**
 * Leaves an element alone if it says that already, so that a selection in it lasts.
 * @param {HTMLElement} element
 * @param {string} text
 * @returns {void}
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * @param {number} value
 * @returns {string}
 */
export function count(value) {
  return value.toLocaleString("en");
}
