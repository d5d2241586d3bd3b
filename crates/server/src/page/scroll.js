// Keeps the conversation at its end as it grows, unless the reader has scrolled up or is selecting.

import { find } from "./dom.js";

/** A reader who scrolls down to this near the end is kept at the end. */
const NEAR_PIXELS = 40;
const log = find("log", HTMLElement);
let isFollowing = true;
let lastTop = 0;

/**
 * @param {() => void} change One that may move the end.
 * @returns {void}
 */
export function following(change) {
  const below = log.scrollHeight - log.scrollTop - log.clientHeight;
  // Positions are fractions of a pixel, and heights are rounded.
  const isAtEnd = below < 2;
  if (isAtEnd || (log.scrollTop > lastTop && below < NEAR_PIXELS)) isFollowing = true;
  else if (log.scrollTop < lastTop) isFollowing = false;
  const selection = getSelection();
  if (selection && !selection.isCollapsed && log.contains(selection.anchorNode)) isFollowing = false;
  change();
  // A button that moved between the press and the release would miss the click.
  if (isFollowing && !log.matches(":active")) log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

/** @returns {void} */
export function showEnd() {
  isFollowing = true;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}
