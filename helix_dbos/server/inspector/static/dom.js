// Building the page. Strings only ever become text nodes, so nothing stored can become markup.

// These could hide or reorder text, such as the arguments that someone is about to approve.
const CONTROL = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\u{e0000}-\u{e007f}]/gu;

function asNode(child) {
  if (child instanceof Node) return child;
  return String(child).replace(CONTROL, (found) => {
    const code = found.codePointAt(0).toString(16).padStart(4, "0");
    return code.length > 4 ? `\\u{${code}}` : `\\u${code}`;
  });
}

/** Makes an element from "tag.class.class", an optional object of attributes and handlers, and children. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0).map(asNode));
  return node;
}

/** Shows one node for each item. An unchanged item keeps its node, and one whose key is the same keeps its folds. */
export function sync(parent, items, build, keyOf = (item) => item?.key) {
  const old = new Map([...parent.children].map((node) => [node.key, node]));
  const nodes = items.map((item) => {
    const signature = JSON.stringify(item);
    const key = keyOf(item) ?? signature;
    const before = old.get(key);
    if (before?.signature === signature) return before;
    const node = Object.assign(build(item), { key, signature });
    if (before) takeOver(before, node);
    return node;
  });
  arrange(parent, nodes);
}

/** Makes these the parent's children. Those that stay are not moved, which would take their focus. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const node of [...parent.children]) if (!wanted.has(node)) remove(node);
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

function takeOver(before, node) {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const folds = all(node, "details");
  all(before, "details").forEach((fold, place) => folds[place] && (folds[place].open = fold.open));
  const focused = all(before, "summary, a").indexOf(document.activeElement);
  if (focused < 0) return;
  before.replaceWith(node);
  all(node, "summary, a")[focused]?.focus({ preventScroll: true });
}

function remove(node) {
  // Keyboard users keep their place when the control that they used goes away.
  if (node.contains(document.activeElement)) node.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
  node.remove();
}
