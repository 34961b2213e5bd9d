// Another tab or a timer can put one button in the place of another, just as the customer goes to press it.
// A button is known by its element, so give it a new `key` when it comes to act on something else.
import { useEffect, useState } from "react";

type Point = { x: number; y: number };

/** Where each button has been since the customer last did anything. */
let places: { button: Element; box: DOMRect }[] = [];

const covers = (box: DOMRect, { x, y }: Point) =>
  x >= box.left - 1 && x <= box.right + 1 && y >= box.top - 1 && y <= box.bottom + 1;

function notePlaces() {
  for (const button of document.querySelectorAll("button:enabled")) {
    const box = button.getBoundingClientRect();
    const there = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    const inSight = there && there.closest("main") === button.closest("main");
    const known = places.some((place) => place.button === button && place.box.x === box.x && place.box.y === box.y);
    if (inSight && !known) places.push({ button, box });
  }
}

function startAfresh() {
  places = [];
  notePlaces();
}

/** Ignores a click or a tap where another button has been, and then gives true. The next one is taken as meant. */
export function useAim() {
  const [missed, setMissed] = useState(false);
  useEffect(() => {
    let mouse: Point | undefined;
    let height = 0;

    function check(event: MouseEvent) {
      // A card takes the clicks of its buttons while they settle. A click by the keyboard has no `detail`.
      const pressed = (event.target as Element).closest("button, .tool");
      if (!pressed || event.detail !== 1) return;
      const misplaced = places.some(({ button, box }) => covers(box, event) && !pressed.contains(button));
      setMissed(misplaced);
      if (!misplaced) return;
      event.stopPropagation();
      startAfresh();
    }

    // A mouse is still aimed only at a place that it has not left.
    function moved(event: PointerEvent) {
      if (event.pointerType === "touch") return;
      places = places.filter(({ box }) => mouse && covers(box, mouse) && covers(box, event));
      mouse = event;
      notePlaces();
    }

    // The browser also scrolls by itself, when the thread's height changes.
    function scrolled() {
      const before = height;
      height = document.querySelector("main")!.scrollHeight;
      height === before ? startAfresh() : notePlaces();
    }

    const listening = new AbortController();
    const { signal } = listening;
    addEventListener("click", check, { signal, capture: true });
    addEventListener("pointermove", moved, { signal });
    addEventListener("scroll", scrolled, { signal, capture: true });
    for (const type of ["click", "keydown", "resize"]) addEventListener(type, startAfresh, { signal });
    addEventListener("input", () => setMissed(false), { signal });
    const changes = new MutationObserver(notePlaces);
    changes.observe(document.body, { subtree: true, childList: true, attributes: true, characterData: true });
    return () => (listening.abort(), changes.disconnect());
  }, []);
  return missed;
}
