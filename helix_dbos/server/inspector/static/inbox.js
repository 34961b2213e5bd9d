// The calls that wait. A decided card stays where it was until the operator clears it.

import { get, url } from "./api.js";
import { Cards } from "./card.js";
import { arrange, el, sync } from "./dom.js";
import { SESSION_FIELDS, anyOf, choice, filters, pager } from "./filters.js";
import { mailList } from "./mail.js";
import { heading, sessionUrl } from "./parts.js";
import { holding, notingMoves, pointedAt } from "./place.js";

const SPEAKERS = { user: "User", assistant: "Agent", tool: "Tool" };

function background({ sessionId, agent, tenantId, userId, recent, mailbox }) {
  const owner = Object.entries({ Agent: agent, Tenant: tenantId, User: userId }).filter(([, name]) => name);
  const line = ({ role, name, text }) => [el("dt", SPEAKERS[role], name && ` ${name}`), el("dd.text", text)];
  return el(
    "div.stack",
    el("p.row", owner.map(([label, name]) => el("span", el("span.muted", `${label} `), el("strong.id", name)))),
    el("dl.recent", { "aria-label": "Recent messages" }, recent.map(line)),
    mailbox?.items.length > 0 && mailList(mailbox, el("a", { href: sessionUrl(sessionId) }, "Read the rest")),
  );
}

export function inboxView(query) {
  const [cards, list, footer] = [new Cards(), el("div.stack", { tabindex: -1 }), el("div")];
  const { cursor, ...chosen } = query;
  const nothing = Object.keys(chosen).length ? "Nothing that matches is waiting." : "Nothing is waiting.";
  const clear = el("button", { disabled: "" }, "Clear decided");
  clear.onclick = () => {
    cards.drop((card) => card.call.outcome);
    dispatchEvent(new Event("changed"));
  };

  async function refresh(signal) {
    const { items, nextCursor, backgrounds } = await get("inbox", query, signal);
    if (cursor && !items.length && !cards.size) return location.replace(url("#/inbox", chosen));
    const update = await cards.prepare(items, { linked: true }, signal);
    const draw = () => {
      update();
      for (const card of cards.values()) {
        const own = backgrounds.find((one) => one.sessionId === card.call.sessionId);
        if (own && !card.call.outcome) sync(card.background, [own], background, () => "background");
      }
      arrange(list, cards.nodes);
      clear.disabled = ![...cards.values()].some((card) => card.call.outcome);
      sync(footer, [{ nextCursor, empty: !items.length }], (page) => pager("#/inbox", query, page, nothing));
    };
    notingMoves(() => holding(pointedAt(), draw));
  }

  const kinds = choice("kind", "Kind", anyOf(["approval", "client", "signal"]), query);
  return { nodes: [el("div.title", heading("Inbox"), clear), filters("#/inbox", query, SESSION_FIELDS, kinds), list, footer], refresh };
}
