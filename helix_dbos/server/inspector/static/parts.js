// Small pieces that several views show.

import { action, announce, post, url } from "./api.js";
import { el } from "./dom.js";

const FOLD_OVER_CHARS = 600;
const AWAITED = { approval: "needs approval", client: "waits for the client's result", signal: "waits for the signal " };

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const badge = (status) => el("span.badge", { "data-status": status }, status);
export const sessionUrl = (id) => url("#/session", { id });
export const sessionLink = (id) => el("a.id", { href: sessionUrl(id) }, id);
export const heading = (text) => el("h1", { tabindex: -1 }, text);
export const errorBox = (error) =>
  el("p.box.error", el("code", error.code), error.retryable ? " (retryable) " : " ", error.message);

export function tokens({ inputTokens, outputTokens, cachedTokens }) {
  const [input, output, cached] = [inputTokens, outputTokens, cachedTokens].map((n) => (n ?? 0).toLocaleString("en"));
  return `${input} in${cachedTokens ? ` (${cached} cached)` : ""}, ${output} out`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds / 60)} min`;
}

export function moment(iso) {
  const date = new Date(iso);
  const today = date.toDateString() === new Date().toDateString();
  return el("time", { datetime: iso, title: iso }, today ? date.toLocaleTimeString() : date.toLocaleString());
}

/** A JSON value. A long one is folded, unless it must be seen `whole`. */
export function value(json, { whole = false } = {}) {
  const short = JSON.stringify(json);
  const text = typeof json === "string" ? json : short.length > 70 ? JSON.stringify(json, null, 2) : short;
  if (whole || text.length <= FOLD_OVER_CHARS) return el("pre", text);
  return el("details", el("summary", `${short.slice(0, 70)}… (${count(text.length, "character")})`), el("pre", text));
}

export function pendingCard(call, { linked = false } = {}) {
  const { sessionId, toolCallId, toolName } = call;
  const reason = el("input", { "aria-label": "Reason for denying", placeholder: "Reason for denying (optional)" });
  const decide = (approved) =>
    action(async () => {
      const why = approved ? {} : { reason: reason.value || null };
      const { status } = await post("answer", { sessionId, toolCallId, approved, ...why });
      const done = `${approved ? "Approved" : "Denied"} ${toolName}.`;
      announce(status === "accepted" ? done : `Nothing changed: ${toolName} was no longer waiting.`);
    });
  const approve = el("button.primary", { onclick: decide(true) }, "Approve");
  const deny = el("button.danger", { onclick: decide(false) }, "Deny");
  return el(
    "article.card.pending",
    { "aria-label": `${toolName} is waiting` },
    el(
      "header",
      el("strong.id", toolName),
      el("span", AWAITED[call.kind], call.signalKey && el("code", call.signalKey)),
      linked && sessionLink(sessionId),
      el("span.facts", "since ", moment(call.createdAt), call.expiresAt && [", until ", moment(call.expiresAt)]),
    ),
    value(call.arguments, { whole: true }),
    call.kind === "approval" && el("div.row", approve, reason, deny),
  );
}

export function composer(label, sessionId) {
  const send = action(async () => {
    const started = await post("send", { sessionId, message: box.value });
    box.value = "";
    location.hash = sessionUrl(started.sessionId);
  });
  const onkeydown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) send(event);
  };
  const box = el("textarea", { "aria-label": label, placeholder: label, rows: 1, onkeydown });
  return el("form.row.composer", { onsubmit: send }, box, el("button.primary", "Send"));
}
