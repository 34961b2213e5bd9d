// The panels beside a session's timeline.

import { url } from "./api.js";
import { el } from "./dom.js";
import { delivery, redeliverButton } from "./lists.js";
import { badge, bytes, dollars, download, moment, sessionLink, terms, tokens, value } from "./parts.js";
import { compactionNote } from "./timeline.js";

const cost = (usage) => (usage.cost !== null ? dollars(usage.cost) : usage.requests > 0 && "no price is known");

function summary({ session, runUsage }) {
  const { agent, activeAgent, companion, tenantId, userId, parentSessionId, forked, sourceId, createdAt, messageCount, usage } = session;
  return terms({
    Agent: agent,
    "Now with": activeAgent !== agent && activeAgent,
    Companion: companion,
    Tenant: tenantId,
    User: userId,
    Parent: parentSessionId && sessionLink(parentSessionId),
    "Forked from": forked && (sourceId ? sessionLink(sourceId) : "a deleted session"),
    Created: moment(createdAt),
    Messages: messageCount.toLocaleString("en"),
    Requests: usage.requests.toLocaleString("en"),
    Tokens: tokens(usage),
    Cost: cost(usage),
    "This run": runUsage?.requests > 0 && [`plus ${tokens(runUsage)}`, runUsage.cost && `, ${dollars(runUsage.cost)}`],
  });
}

const list = (items, line, rest) => [el("ul.listed", items.map((item) => el("li", line(item)))), rest];

function children({ items, nextCursor }, { sessionId }) {
  const child = (one) => [el("strong", one.agent), " ", badge(one.status), sessionLink(one.sessionId)];
  return list(items, child, nextCursor && el("a", { href: url("#/sessions", { parent: sessionId }) }, "All children"));
}

function files({ items, nextCursor }, { sessionId, showMoreFiles }) {
  const file = ({ name, size, mediaType }) => [download(name, { sessionId, name }), el("span.muted", `${mediaType}, ${bytes(size)}`)];
  return list(items, file, nextCursor && showMoreFiles());
}

function owed({ items }) {
  return list(items, (one) => [el("p.row", delivery(one), one.parked && redeliverButton(one)), one.error && el("code", one.error)]);
}

const handoffs = (agents) => list(agents, (agent) => ["to ", el("strong", agent)]);

const BODIES = { Session: summary, Children: children, Files: files, "Owed results": owed, Handoffs: handoffs, Summary: compactionNote };

/** The panels that have something to show. */
export function panelsOf({ session, children, files, owed }, { state, compaction, runUsage }, running) {
  const { stamp, version, updatedAt, ...steady } = session;
  const filled = (page) => page.items.length > 0 && page;
  const contents = {
    Session: { session: steady, runUsage: running ? runUsage : null },
    "Owed results": filled(owed),
    State: state,
    Children: filled(children),
    Files: filled(files),
    Handoffs: session.handoffs,
    Summary: compaction,
    Metadata: session.metadata,
  };
  return Object.entries(contents).flatMap(([key, content]) => (Object.keys(content || {}).length ? [{ key, content }] : []));
}

export function panel({ key: title, content }, view) {
  // JSON has a fold whatever its size, so that growing cannot shut it.
  const body = BODIES[title]?.(content, view) ?? el("details", { open: "" }, el("summary", "JSON"), value(content, { whole: true }));
  return el("section.card", { "aria-label": title }, el("h2", title), body);
}
