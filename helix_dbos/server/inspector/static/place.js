// Keeping the reader's place while the page changes.

const NEAR_PX = 40;

/** A banner makes the footer taller, and that must not count as the reader's leaving the end. */
export function isAtEnd() {
  const near = Math.max(NEAR_PX, document.querySelector("footer").offsetHeight - NEAR_PX / 2);
  return scrollY + innerHeight >= document.documentElement.scrollHeight - near;
}

export const goToEnd = () => scrollTo(0, document.documentElement.scrollHeight);

export function isOnScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** Where cards' buttons were before the page moved or removed them, since the reader last scrolled or clicked. */
let vacated = [];
for (const type of ["touchmove", "wheel", "click", "hashchange"]) addEventListener(type, () => (vacated = []), { passive: true });

/** Whether a press on `button` is where another one was. */
export const wasAnothers = (button, x, y) =>
  vacated.some(([other, { left, right, top, bottom }]) => other !== button && left <= x && x <= right && top <= y && y <= bottom);

/** Makes a change that may scroll, and notes the places that cards' buttons have left. */
export function notingMoves(change) {
  const buttons = [...document.querySelectorAll("main article button")].filter(isOnScreen);
  const places = buttons.map((button) => [button, button.getBoundingClientRect()]);
  change();
  vacated.push(...places.filter(([button, { top }]) => !button.isConnected || button.getBoundingClientRect().top !== top));
}

/** Makes a change, and scrolls so that `anchor` stays where it is on the screen. */
export function holding(anchor, change) {
  const top = anchor?.getBoundingClientRect().top;
  change();
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

/** The innermost thing under the pointer that someone may be about to click. */
export const pointedAt = () => [...document.querySelectorAll("main :is(article, .decide, tbody tr):hover")].at(-1);
