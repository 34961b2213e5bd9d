// The views that are tables: sessions, owed results and schedules.

import { action } from "./actions.js";
import { get, post } from "./api.js";
import { starter } from "./composer.js";
import { el, sync } from "./dom.js";
import { SESSION_FIELDS, anyOf, choice, filters, pager } from "./filters.js";
import { badge, dollars, errorBox, heading, moment, sessionLink, sessionUrl, tokens } from "./parts.js";
import { holding, pointedAt } from "./place.js";

const STATUSES = ["queued", "active", "paused", "completed", "failed", "interrupted"];

/** One page of the list `name`. `columns` maps each heading to the function that fills its cell. */
function table(name, query, columns, nothing) {
  const [rows, footer] = [el("tbody"), el("div")];
  const row = (item) => el("tr", Object.entries(columns).map(([label, cell]) => el("td", { "data-label": label }, cell(item))));
  const refresh = async (signal) => {
    const { items, nextCursor } = await get(name, query, signal);
    holding(pointedAt(), () => sync(rows, items, row));
    sync(footer, [{ nextCursor, empty: !items.length }], (page) => pager(`#/${name}`, query, page, nothing));
  };
  const head = el("thead", el("tr", Object.keys(columns).map((label) => el("th", { scope: "col" }, label))));
  return { nodes: [el("div.card.table", { tabindex: -1 }, el("table", head, rows)), footer], refresh };
}

function finder() {
  const id = el("input", { "aria-label": "Session id", placeholder: "Session id", required: "" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = sessionUrl(id.value);
  };
  return el("form.row", { onsubmit }, id, el("button", "Open"));
}

export function sessionsView(query, settings) {
  const columns = {
    Session: ({ sessionId }) => sessionLink(sessionId),
    Agent: ({ agent, activeAgent }) => (activeAgent === agent ? agent : `${agent} → ${activeAgent}`),
    Status: ({ status }) => badge(status),
    Tenant: ({ tenantId }) => tenantId,
    User: ({ userId }) => userId,
    Messages: ({ messageCount }) => messageCount.toLocaleString("en"),
    Tokens: ({ usage }) => el("span.brief", tokens(usage)),
    Cost: ({ usage }) => usage.cost !== null && dollars(usage.cost),
    Updated: ({ updatedAt }) => el("span.brief", moment(updatedAt)),
  };
  const { nodes, refresh } = table("sessions", query, columns, "No sessions match.");
  const above = [
    el("div.title", heading(query.parent ? `Children of ${query.parent}` : "Sessions"), finder()),
    settings.chatAgent && starter(settings.chatAgent),
    filters("#/sessions", query, SESSION_FIELDS, choice("status", "Status", anyOf(STATUSES), query)),
  ];
  return { nodes: [...above, ...nodes], refresh };
}

export function redeliverButton({ sessionId, runId }) {
  const onclick = action(async () => {
    const { redelivered } = await post("redeliver", { sessionId, runId });
    return redelivered ? `The result of session ${sessionId} is being tried again.` : "Nothing changed: that result was no longer parked.";
  });
  return el("button", { onclick }, "Redeliver");
}

export const delivery = ({ parked, attempts }) => badge(parked ? "parked" : attempts ? "trying" : "due");

export function resultsView(query) {
  const columns = {
    Session: ({ sessionId }) => sessionLink(sessionId),
    Agent: ({ agent }) => agent,
    Run: ({ status }) => badge(status),
    Ended: ({ createdAt }) => el("span.brief", moment(createdAt)),
    Delivery: delivery,
    Attempts: ({ attempts }) => attempts,
    "Last error": ({ error }) => error && el("code", error),
    Action: (result) => result.parked && redeliverButton(result),
  };
  const { nodes, refresh } = table("results", query, columns, "No such result is owed.");
  const above = [
    el("div.title", heading("Results"), el("p.muted", "Runs that have ended, and whose on_result has not yet returned.")),
    filters("#/results", query, SESSION_FIELDS, choice("parked", "Show", { "": "all", true: "parked" }, query)),
  ];
  return { nodes: [...above, ...nodes], refresh };
}

export function schedulesView(query) {
  const columns = {
    Name: ({ name }) => el("strong.id", name),
    Agent: ({ agent }) => agent,
    Tenant: ({ tenantId }) => tenantId,
    When: ({ cron, timezone }) => [el("code", cron), " ", el("span.brief", timezone)],
    "Next tick": ({ nextTick }) => el("span.brief", moment(nextTick)),
    "Last tick": ({ lastTick }) => el("span.brief", lastTick ? moment(lastTick) : "none yet"),
    "Went to": ({ lastSessionId, lastError }) => (lastError ? errorBox(lastError) : lastSessionId && sessionLink(lastSessionId)),
  };
  const { nodes, refresh } = table("schedules", query, columns, "No schedules match.");
  return { nodes: [el("div.title", heading("Schedules")), filters("#/schedules", query, ["tenantId"]), ...nodes], refresh };
}
