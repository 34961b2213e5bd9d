// Doing what a control asks, and saying what came of it.

import { el } from "./dom.js";
import { wasAnothers } from "./place.js";

const SLOW_MS = 2000;
const TREMOR_PX = 5;

/** Where the mouse last went, and the button that was there at the time. */
let aim = null;
/** Not every browser tells a click that it came from a finger. */
let pressedWith = null;

for (const type of ["pointerdown", "keydown"]) addEventListener(type, (event) => (pressedWith = event.pointerType));
addEventListener("pointermove", ({ clientX: x, clientY: y, target }) => {
  if (!aim?.button || Math.hypot(x - aim.x, y - aim.y) > TREMOR_PX) aim = { x, y, button: target.closest?.("button") };
});
for (const type of ["wheel", "hashchange"]) addEventListener(type, () => (aim = null), { passive: true });

/** Whether the page has put this button under a mouse or a finger that was aimed at another. A second click is meant. */
function isMisplaced({ pointerType, currentTarget, clientX, clientY }) {
  if (["touch", "pen"].includes(pressedWith)) return wasAnothers(currentTarget, clientX, clientY);
  if (pointerType !== "mouse" || !aim?.button || aim.button === currentTarget) return false;
  aim.button = currentTarget;
  return true;
}

export function announce(text = "", kind = "notice") {
  const [banner, shown] = [document.getElementById(kind), el("span", text).textContent];
  if (banner.textContent !== shown) banner.textContent = shown; // Or a screen reader would say it again.
}

/** An event handler that ignores a second press while it works, shows what went wrong, and refreshes the view. */
export function action(work) {
  let busy = false;
  return async (event) => {
    event.preventDefault();
    if (busy || event.detail > 1) return;
    if (isMisplaced(event)) return announce("The page changed under the pointer, so nothing was done. Look again.");
    busy = true;
    announce();
    const slow = setTimeout(announce, SLOW_MS, "The server has not answered yet…");
    const outcome = await work().catch((error) => error.message);
    clearTimeout(slow);
    announce(outcome);
    busy = false;
    dispatchEvent(new Event("changed"));
  };
}
