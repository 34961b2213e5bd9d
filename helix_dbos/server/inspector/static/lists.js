// The list of sessions and the inbox. Filters and the page's cursor live in the address, so both can be shared.

import { get, url } from "./api.js";
import { el, sync } from "./dom.js";
import { mailCard } from "./mail.js";
import { badge, composer, heading, moment, pendingCard, sessionLink, sessionUrl, tokens } from "./parts.js";

const STATUSES = ["queued", "active", "paused", "completed", "failed", "interrupted"];
const COLUMNS = ["Session", "Agent", "Status", "User", "Messages", "Tokens", "Updated"];

function filters(route, query, name, label, choices) {
  const field = (key, text, placeholder = "") =>
    el("label", text, el("input", { name: key, value: query[key] ?? "", placeholder }));
  const select = el("select", { name }, el("option", { value: "" }, "any"), choices.map((one) => el("option", one)));
  select.value = query[name] ?? "";
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = url(route, Object.fromEntries(new FormData(event.target)));
  };
  return el(
    "form.row.filters",
    { onsubmit, role: "search" },
    el("label", label, select),
    field("agent", "Agent"),
    field("userId", "User"),
    field("metadata", "Metadata", '{"key": "value"}'),
    el("button", "Filter"),
  );
}

function finder() {
  const id = el("input", { "aria-label": "Session id", placeholder: "Session id", required: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = sessionUrl(id.value);
  };
  return el("form.row", { onsubmit }, id, el("button", "Open"));
}

/** Keeps `list` showing one page of `name`, above a line that says when it is empty or has more. */
function paged(name, query, list, build, nothing, itemsOf = (page) => page.items) {
  const footer = el("div.footer");
  const refresh = async () => {
    const page = await get(name, query);
    const { items, nextCursor } = page;
    sync(list, itemsOf(page), build);
    const more = el("a", { href: url(`#/${name}`, { ...query, cursor: nextCursor }) }, "Next page");
    sync(footer, nextCursor || !items.length ? [nextCursor] : [], () => (nextCursor ? more : el("p.muted", nothing)));
  };
  return { footer, refresh };
}

function sessionRow(session) {
  const { sessionId, agent, status, userId, messageCount, usage, updatedAt } = session;
  const cells = [sessionLink(sessionId), agent, badge(status), userId, messageCount, tokens(usage), moment(updatedAt)];
  return el("tr", cells.map((cell) => el("td", cell)));
}

export function sessionsView(query, settings) {
  const rows = el("tbody");
  const { footer, refresh } = paged("sessions", query, rows, sessionRow, "No sessions match.");
  const head = el("thead", el("tr", COLUMNS.map((column) => el("th", { scope: "col" }, column))));
  const nodes = [
    el("div.title", heading("Sessions"), finder()),
    settings.chatAgent && composer(`Start a session with ${settings.chatAgent}`),
    filters("#/sessions", query, "status", "Status", STATUSES),
    el("div.card.table", { tabindex: -1 }, el("table", head, rows)),
    footer,
  ];
  return { nodes, refresh };
}

/** A session's mail follows its first call, in a card of its own so that new mail takes no typing from the call's. */
function withMail({ items, mail }) {
  return items.flatMap((call) => [call, ...mail.filter((box) => box.sessionId === call.sessionId && box.mail.length)]);
}

function inboxCard(item) {
  if (!item.mail) return pendingCard(item, { linked: true });
  return mailCard(item, el("a", { href: sessionUrl(item.sessionId) }, "Read the rest"));
}

export function inboxView(query) {
  const cards = el("div.stack", { tabindex: -1 });
  const { footer, refresh } = paged("inbox", query, cards, inboxCard, "Nothing is waiting.", withMail);
  const form = filters("#/inbox", query, "kind", "Kind", ["approval", "client", "signal"]);
  return { nodes: [el("div.title", heading("Inbox")), form, cards, footer], refresh };
}
