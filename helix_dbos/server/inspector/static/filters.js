// The form above a list. Its values live in the address, so that a filtered view can be shared.

import { url } from "./api.js";
import { el } from "./dom.js";

const LABELS = { tenantId: "Tenant", agent: "Agent", userId: "User", metadata: "Metadata" };

export const SESSION_FIELDS = Object.keys(LABELS);

/** `options` maps each value to its label. */
export function choice(name, label, options, query) {
  const select = el("select", { name }, Object.entries(options).map(([value, text]) => el("option", { value }, text)));
  select.value = query[name] ?? select.value;
  return el("label", label, select);
}

export const anyOf = (values) => ({ "": "any", ...Object.fromEntries(values.map((value) => [value, value])) });

export function filters(route, query, names, ...choices) {
  const field = (name) => {
    const placeholder = name === "metadata" ? '{"key": "value"}' : "";
    return el("label", LABELS[name], el("input", { name, value: query[name] ?? "", placeholder }));
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const given = [...new FormData(event.target)].map(([name, text]) => [name, text.trim()]);
    location.hash = url(route, { parent: query.parent, ...Object.fromEntries(given) });
  };
  return el("form.row.filters", { onsubmit, role: "search" }, choices, names.map(field), el("button", "Filter"));
}

/** The links under a page of a list. A later page that is empty leads back to the items before it. */
export function pager(route, { cursor, ...query }, { nextCursor, empty }, nothing) {
  const link = (label, at) => el("a", { href: url(route, { ...query, cursor: at }) }, label);
  return el(
    "div.row.pager",
    empty && el("p.muted", cursor ? "This page has no more." : nothing),
    cursor && link("Back to the first page"),
    nextCursor && link("Next page", nextCursor),
  );
}
