// One session: its timeline, what it waits for, and its state and children.

import { action, get, post } from "./api.js";
import { el, sync } from "./dom.js";
import { Follower } from "./follow.js";
import { mailCard } from "./mail.js";
import { badge, composer, count, errorBox, heading, moment, pendingCard, sessionLink, tokens, value } from "./parts.js";
import { timelineEntry } from "./timeline.js";

const VERBS = { queued: "Stop", active: "Stop", paused: "Stop", failed: "Retry", interrupted: "Resume" };
const ENTRIES_AT_ONCE = 300;
const MAIL_AT_ONCE = 50;

function panel([title, content]) {
  const child = ({ sessionId, agent, status }) => el("li", el("strong", agent), " ", badge(status), sessionLink(sessionId));
  const body = { Session: summary, Children: (children) => el("ul.children", children.map(child)) }[title] ?? value;
  return el("section.card", { "aria-label": title }, el("h2", title), body(content));
}

function summary({ agent, userId, parentSessionId, createdAt, messageCount, usage }) {
  const rows = {
    Agent: agent,
    User: userId,
    Parent: parentSessionId && sessionLink(parentSessionId),
    Created: moment(createdAt),
    Messages: String(messageCount),
    Requests: String(usage.requests),
    Tokens: tokens(usage),
  };
  return el("dl", Object.entries(rows).flatMap(([name, fact]) => (fact ? [el("dt", name), el("dd", fact)] : [])));
}

export function sessionView({ id: sessionId = "" }, settings) {
  const [controls, above, waiting] = [el("div.row", { tabindex: -1 }), el("div.stack"), el("div.stack")];
  const [timeline, side] = [el("ol.timeline", { "aria-label": "Timeline" }), el("aside.stack")];
  let [reading, stale, closed, last] = [null, true, false, ENTRIES_AT_ONCE];
  let [mailbox, limit] = [null, MAIL_AT_ONCE];

  const readAgain = () => {
    stale = true;
    dispatchEvent(new Event("refresh"));
  };
  const follower = new Follower(sessionId, drawSoon, readAgain);
  const showEarlier = () => {
    last += ENTRIES_AT_ONCE;
    readAgain();
  };
  const showMoreMail = () => {
    limit += MAIL_AT_ONCE;
    readAgain();
  };

  function control(status) {
    const verb = VERBS[status];
    const onclick = action(() => post(verb.toLowerCase(), { sessionId }));
    return el("div.row", el("span", { role: "status", "aria-label": "Status" }, badge(status)), verb && el("button", { onclick }, verb));
  }

  let frame = 0;
  function drawSoon() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  }

  function draw() {
    const { session, state, children, pending, earlier, problem } = reading;
    const page = document.documentElement;
    const atEnd = scrollY > 0 && scrollY + innerHeight >= page.scrollHeight - 40;
    const panels = { Session: session, State: state, Children: children, Metadata: session.metadata };
    sync(controls, [session.status], control);
    sync(above, [problem, earlier].filter(Boolean), (item) =>
      item === problem ? errorBox(problem) : el("button", { onclick: showEarlier }, `Show earlier (${count(earlier, "item")})`),
    );
    sync(timeline, [...reading.timeline, ...follower.entries()], timelineEntry);
    sync(waiting, mailbox.mail.length ? [...pending, mailbox] : pending, (item) =>
      item === mailbox ? mailCard(mailbox, el("button", { onclick: showMoreMail }, "Show more mail")) : pendingCard(item),
    );
    sync(side, Object.entries(panels).filter(([, content]) => Object.keys(content).length), panel);
    if (atEnd) scrollTo(0, page.scrollHeight);
  }

  async function refresh() {
    mailbox = await get("mailbox", { sessionId, limit }); // Mail arrives without changing the summary.
    // The summary is one row, so an idle session costs little to watch.
    if (stale || JSON.stringify(await get("summary", { sessionId })) !== JSON.stringify(reading?.session)) {
      stale = false;
      reading = await get("session", { sessionId, last });
    }
    if (closed) return;
    follower.catchUp(reading);
    draw();
  }

  function close() {
    closed = true;
    follower.close();
  }

  const send = settings.chatAgent && composer("Send a message", sessionId);
  const column = el("div.stack", { tabindex: -1 }, above, timeline, el("div.stack.dock", waiting, send));
  return { nodes: [el("div.title", heading(sessionId), controls), el("div.columns", column, side)], refresh, close };
}
