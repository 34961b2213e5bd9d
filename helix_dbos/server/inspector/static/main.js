// Chooses the view from the address, keeps it fresh, and says when it is not.

import { announce } from "./actions.js";
import { SignedOut, get } from "./api.js";
import { el } from "./dom.js";
import { keepDraftsFor, recall, remember } from "./drafts.js";
import { inboxView } from "./inbox.js";
import { resultsView, schedulesView, sessionsView } from "./lists.js";
import { overviewView } from "./overview.js";
import { heading } from "./parts.js";
import { goToEnd } from "./place.js";
import { sessionView } from "./session.js";

const POLL_MS = 1500;
const SLOW_MS = 5000;
const VIEWS = { session: sessionView, inbox: inboxView, overview: overviewView, results: resultsView, schedules: schedulesView };
const LEFT_AT = `helix ${location.pathname} left at`;

const byId = (id) => document.getElementById(id);
/** How far each entry of the browser's history was scrolled when it was left. */
const scrolls = new Map();
let [settings, view, visit, readAt] = [null, null, null, null];
let [reading, again, slow] = [null, false, null];

function display(shown) {
  view?.close?.();
  clearTimeout(slow);
  [view, readAt, slow] = [shown, null, null];
  document.querySelector("main").replaceChildren(...view.nodes.filter(Boolean));
  byId("tools").replaceChildren(...(view.footer ?? []));
  const title = document.querySelector("h1");
  document.title = `${title.textContent} - Helix inspector`;
  title.focus({ preventScroll: true });
  announce();
  announce("", "problem");
}

function show() {
  const [route, query] = location.hash.slice(2).split(/\?(.*)/);
  const name = Object.hasOwn(VIEWS, route) ? route : "sessions";
  scrolls.set(visit, scrollY);
  visit = history.state ?? Math.random();
  history.replaceState(visit, "");
  display((VIEWS[name] ?? sessionsView)(Object.fromEntries(new URLSearchParams(query)), settings));
  scrollTo(0, 0);
  const current = `#/${name === "session" ? "sessions" : name}`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === current ? "page" : null;
}

/** Nothing that was read stays on the page. Reads go on, so that signing in from another tab brings it back. */
function signOut() {
  if (view !== null && settings === null) return;
  settings = null;
  byId("operator").textContent = byId("waiting").textContent = "";
  const onclick = () => {
    remember(LEFT_AT, location.hash); // A login page knows only the part of the address before the #.
    location.reload();
  };
  const words = el("p", "You are signed out. What you had typed is kept in this tab.");
  display({ nodes: [el("div.card.signed-out", heading("Sign in again"), words, el("button.primary", { onclick }, "Sign in"))] });
}

async function read(signal) {
  const [before, now] = [settings, await get("frame", {}, signal)];
  settings = now;
  keepDraftsFor(now.operator);
  byId("operator").textContent = now.operator;
  byId("waiting").textContent = now.waiting ? `${now.waiting}${now.more ? "+" : ""}` : "";
  if (before?.operator !== now.operator) show();
  warnIfSlow(); // A new view starts its own time.
  await view.refresh(signal);
  if (readAt === null && view.opensAtEnd) goToEnd();
  else if (readAt === null && scrolls.has(visit)) scrollTo(0, scrolls.get(visit));
  readAt = new Date();
}

function warn(cause) {
  announce(readAt ? `${cause} This page may be out of date: it was read at ${readAt.toLocaleTimeString()}.` : cause, "problem");
}

/** The time runs from the first read that went unanswered, or an operator who keeps clicking would never be warned. */
function warnIfSlow() {
  slow ??= setTimeout(() => byId("problem").textContent || warn("The server is slow to answer."), SLOW_MS);
}

/** Reads now. A read that is under way is dropped, so that it can neither hold this one up nor overwrite it. */
async function restart() {
  reading?.abort();
  const { signal } = (reading = new AbortController());
  warnIfSlow();
  again = false;
  const failure = await read(signal).catch((error) => error);
  if (signal.aborted) return;
  clearTimeout(slow);
  [reading, slow] = [null, null];
  if (failure instanceof SignedOut) signOut();
  if (failure && !(failure instanceof SignedOut)) warn(failure.message);
  else announce("", "problem");
  if (again) restart();
}

function refresh() {
  if (reading) again = true;
  else restart();
}

addEventListener("refresh", refresh);
addEventListener("changed", restart);
addEventListener("hashchange", () => {
  if (settings !== null) show();
  restart();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
setInterval(() => document.hidden || reading || restart(), POLL_MS);

history.scrollRestoration = "manual";
if (!location.hash && recall(LEFT_AT)) history.replaceState(null, "", recall(LEFT_AT));
remember(LEFT_AT, null);
restart();
