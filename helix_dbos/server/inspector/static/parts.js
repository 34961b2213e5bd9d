// Small pieces that several views show.

import { url } from "./api.js";
import { el } from "./dom.js";

const FOLD_OVER_CHARS = 600;

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const badge = (status) => el("span.badge", { "data-status": status }, status);
export const sessionUrl = (id) => url("#/session", { id });
export const sessionLink = (id) => el("a.id", { href: sessionUrl(id) }, id);
export const heading = (text) => el("h1", { tabindex: -1 }, text);
export const facts = (...items) => el("span.facts", items.filter(Boolean).map((item) => el("span", item)));
export const clipped = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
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

/** The server sends an amount as text. Small ones keep enough digits to tell them apart. */
export function dollars(amount) {
  const digits = amount > 0 && amount < 1 ? { maximumSignificantDigits: 3 } : {};
  const text = Number(amount).toLocaleString("en", { style: "currency", currency: "USD", ...digits });
  return /\.\d$/.test(text) ? `${text}0` : text;
}

export function bytes(size) {
  if (size < 1000) return count(size, "byte");
  return size < 1e6 ? `${(size / 1e3).toFixed(1)} KB` : `${(size / 1e6).toFixed(1)} MB`;
}

/** A link that saves one of a session's files, which is named by its `name` or its `digest`. */
export const download = (label, query) => el("a", { href: url("api/file", query), download: "" }, label);

/** A list of terms, without those that have no value. */
export const terms = (rows) =>
  el("dl", Object.entries(rows).map(([name, fact]) => fact && [el("dt", name), el("dd", fact)]));
