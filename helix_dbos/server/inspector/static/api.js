// Talking to the server. Every URL is relative, so the page works wherever it is mounted.

const PATIENCE_MS = 30_000;

/** The server, or a proxy before it, wants the operator to sign in. */
export class SignedOut extends Error {}

export function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Integers too large for a double keep their digits, where the browser allows it. */
export function parse(text) {
  const inexact = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, raw) => (raw && inexact(value) ? JSON.rawJSON(raw.source) : value));
}

/** A request that hangs is given up, so that it does not keep one of the browser's few connections. */
async function exchange(path, { signal, ...options }) {
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), PATIENCE_MS);
  try {
    const either = signal ? AbortSignal.any([signal, limit.signal]) : limit.signal;
    const response = await fetch(`api/${path}`, { ...options, signal: either, redirect: "manual" });
    return [response, await response.text()];
  } catch {
    throw new Error(`The server did not answer.${options.method ? " Check whether that took effect." : ""}`);
  } finally {
    clearTimeout(timer);
  }
}

async function request(path, options) {
  const [response, text] = await exchange(path, options);
  options.signal?.throwIfAborted();
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  // No route here redirects or answers with a page, so either is the way to a login.
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status) || (response.ok && !isJson)) {
    throw new SignedOut("You are signed out, so nothing was done.");
  }
  const body = isJson ? parse(text) : null;
  if (response.ok) return body;
  const unsure = options.method && response.status >= 500 ? " Check whether that took effect." : "";
  const message = body?.code ? `${body.code}: ${body.error}` : `The server answered with ${response.status}.${unsure}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = (path, query, signal) => request(url(path, query), { signal });

export const post = (path, body) =>
  request(path, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
