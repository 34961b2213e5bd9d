// Charts made of plain elements. Each also has its figures as text.

import { el } from "./dom.js";

const described = (counts) => Object.entries(counts).filter(([, number]) => number).map(([name, number]) => `${number.toLocaleString("en")} ${name}`);

/** The Content Security Policy forbids a style attribute, but not setting a property. */
function piece(status, share) {
  const node = el("span.piece", { "data-status": status });
  node.style.setProperty("--share", `${100 * share}%`);
  return node;
}

/** A column for each slot of time, stacked by status. `label` puts a slot's time in words. */
export function columns(slots, statuses, label) {
  const sum = (counts) => Object.values(counts).reduce((total, number) => total + number, 0);
  const most = Math.max(...slots.map(({ counts }) => sum(counts)));
  const totals = Object.fromEntries(statuses.map((status) => [status, sum(slots.map(({ counts }) => counts[status] ?? 0))]));
  const column = ({ at, counts }) => {
    const text = `${label(at)}: ${described(counts).join(", ") || "no runs"}`;
    const pieces = statuses.filter((status) => counts[status]).map((status) => piece(status, counts[status] / most));
    return el("div.column", { role: "img", "aria-label": text, title: text }, pieces);
  };
  const marks = [slots[0], slots[Math.floor(slots.length / 2)], slots.at(-1)];
  return [
    el("ul.row.legend", statuses.filter((status) => totals[status]).map((status) => el("li", { "data-status": status }, described({ [status]: totals[status] })))),
    el("div.axis", most.toLocaleString("en")),
    el("div.plot", slots.map(column)),
    el("div.axis", marks.map(({ at }) => el("span", label(at)))),
  ];
}

/** A bar for each row, which has a `label`, a `text`, and `amounts` by status. */
export function bars(rows) {
  const most = Math.max(...rows.map(({ amounts }) => Object.values(amounts).reduce((total, amount) => total + amount, 0)));
  const bar = (amounts) => Object.entries(amounts).map(([status, amount]) => amount > 0 && piece(status, amount / most));
  return el("ul.bars", rows.map(({ label, text, amounts }) => el("li", el("span.id", label), el("span.amount", text), el("div.track", bar(amounts)))));
}
