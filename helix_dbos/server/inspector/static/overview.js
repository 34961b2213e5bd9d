// Runs, failures, backlog and spend at a glance.

import { get } from "./api.js";
import { bars, columns } from "./charts.js";
import { el, sync } from "./dom.js";
import { choice, filters } from "./filters.js";
import { count, dollars, duration, heading, moment } from "./parts.js";

const FRESH_MS = 30_000; // These reads cost more than a list's.
const PERIODS = { day: "24 hours", hour: "hour", week: "7 days", month: "30 days" };
const STATUSES = ["completed", "paused", "interrupted", "failed", "active"];
const WAITING = ["queued", "active", "paused"];

function chart(title, { partial }, body, nothing, ...facts) {
  const caveat = partial && el("p.box.warning", "There are too many rows to count them all, so the true figures are higher. Try a shorter period.");
  return el("section.card.chart", { "aria-label": title }, el("header", el("h2", title), el("span.facts", facts)), caveat, body || el("p.muted", nothing));
}

function timeLabel(period) {
  const [day, time] = [{ month: "short", day: "numeric" }, { hour: "numeric", minute: "2-digit" }];
  const format = { month: { ...day, timeZone: "UTC" }, week: { ...day, ...time } }[period] ?? time;
  return (at) => new Date(at).toLocaleString([], format);
}

function backlogRow([agent, rows]) {
  const ordered = WAITING.flatMap((status) => rows.filter((row) => row.status === status));
  const age = ({ status, oldest }) => (status === "queued" ? ` (oldest ${duration(Math.max(Date.now() - Date.parse(oldest), 0) / 1000)})` : "");
  const text = ordered.map((row) => `${row.runs.toLocaleString("en")} ${row.status}${age(row)}`).join(", ");
  return { label: agent, text, amounts: Object.fromEntries(ordered.map(({ status, runs }) => [status, runs])) };
}

const amount = ({ cost, unpriced }) => dollars(cost) + (unpriced ? `, and ${count(unpriced, "request")} with no price` : "");

function spendBars(rows) {
  const label = ({ name, others }) => (others ? count(others, "other") : (name ?? "(no tenant)"));
  return rows.length > 0 && bars(rows.map((row) => ({ label: label(row), text: amount(row), amounts: { spent: Number(row.cost) } })));
}

function charts({ runs, backlog, spend }, period) {
  const anyRuns = runs.slots.some(({ counts }) => Object.values(counts).some(Boolean));
  const failures = runs.failures.map(({ code, runs: failed }) => ({ label: code, text: count(failed, "run"), amounts: { failed } }));
  const waiting = [...Map.groupBy(backlog.rows, ({ agent }) => agent)].sort(([a], [b]) => a.localeCompare(b)).map(backlogRow);
  return el(
    "div.charts",
    chart("Runs", runs, anyRuns && columns(runs.slots, STATUSES, timeLabel(period)), "No run began in this period.", "by when they began"),
    chart("Failures by code", runs, failures.length > 0 && bars(failures), "No run failed."),
    chart("Backlog", backlog, waiting.length > 0 && bars(waiting), "No session is queued, active or paused.", "sessions now"),
    chart("Spend by tenant", spend, spendBars(spend.tenants), "Nothing was billed.", `${dollars(spend.total.cost)} in all`),
    chart("Spend by agent", spend, spendBars(spend.agents), "Nothing was billed.", count(spend.total.requests, "request")),
  );
}

export function overviewView(query) {
  const [body, asOf] = [el("div"), el("p.muted")];
  let readAt = -Infinity;

  async function refresh(signal) {
    if (performance.now() - readAt < FRESH_MS) return;
    sync(body, [await get("overview", query, signal)], (figures) => charts(figures, query.period));
    asOf.replaceChildren("As of ", moment(new Date().toISOString()));
    readAt = performance.now();
  }

  const form = filters("#/overview", query, ["tenantId"], choice("period", "The last", PERIODS, query));
  return { nodes: [el("div.title", heading("Overview"), asOf), form, body], refresh };
}
