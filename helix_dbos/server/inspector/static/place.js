// Keeping the reader's place while the page changes.

const NEAR_PX = 40;

/** A banner makes the footer taller, and that must not count as the reader's leaving the end. */
export function isAtEnd() {
  const near = Math.max(NEAR_PX, document.querySelector("footer").offsetHeight - NEAR_PX / 2);
  return scrollY + innerHeight >= document.documentElement.scrollHeight - near;
}

export const goToEnd = () => scrollTo(0, document.documentElement.scrollHeight);

/** Makes a change, and scrolls so that `anchor` stays where it is on the screen. */
export function holding(anchor, change) {
  const top = anchor?.getBoundingClientRect().top;
  change();
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

/** The innermost thing under the pointer that someone may be about to click. */
export const pointedAt = () => [...document.querySelectorAll("main :is(article, .decide, tbody tr):hover")].at(-1);
