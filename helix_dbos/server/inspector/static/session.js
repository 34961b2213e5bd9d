// One session. It opens at its latest step, and follows for as long as the reader stays there.

import { action } from "./actions.js";
import { get } from "./api.js";
import { Cards, keyOf } from "./card.js";
import { composer } from "./composer.js";
import { controls, isRunning } from "./controls.js";
import { arrange, el, sync } from "./dom.js";
import { Follower } from "./follow.js";
import { History } from "./history.js";
import { mailList } from "./mail.js";
import { panel, panelsOf } from "./panels.js";
import { errorBox, heading, sessionLink, sessionUrl } from "./parts.js";
import { goToEnd, holding, isAtEnd, isOnScreen, notingMoves, pointedAt } from "./place.js";
import { timelineEntry } from "./timeline.js";

const AT_ONCE = 50;
const MOST_LISTED = 1000;

export function sessionView({ id: sessionId = "" }) {
  const [history, cards, buttons, box] = [new History(sessionId), new Cards(), controls(sessionId), composer(sessionId)];
  const follower = new Follower(sessionId, () => keepingPlace(drawTimeline), () => dispatchEvent(new Event("refresh")));
  const [earlier, notes, calls, mail] = [el("div.stack"), el("div.stack"), el("div.stack"), el("div.stack")];
  const [timeline, side] = [el("ol.timeline", { "aria-label": "Timeline" }), el("aside.stack")];
  const limits = { mail: AT_ONCE, files: AT_ONCE };
  let [reading, detail, entries] = [null, null, []];

  function showMore(list) {
    const onclick = action(async () => void (limits[list] += AT_ONCE));
    return limits[list] < MOST_LISTED ? el("button", { onclick }, `Show more ${list}`) : el("p.muted", "There are more.");
  }

  const showEarlier = action(async () => {
    await history.readEarlier();
    holding(timeline.querySelector(".checkpoint"), drawHistory);
  });

  const isClosed = (card) => !detail.questions.some((call) => keyOf(call) === keyOf(card.call));

  function clearDecided() {
    cards.drop(isClosed);
    keepingPlace(drawAround);
  }

  /**
   * What the pointer is on stays put, or else a closed card that is on screen, since a finger points at nothing until it taps.
   * Otherwise a reader who is at the end stays at the end. `change` is given the cards that were on screen.
   */
  function keepingPlace(change) {
    const seen = [...cards.values()].filter((card) => isOnScreen(card.node));
    // After a tap, a phone goes on hovering over what was tapped, wherever that scrolls to.
    const pointed = pointedAt();
    const anchor = pointed && isOnScreen(pointed) ? pointed : seen.find(isClosed)?.node;
    const following = isAtEnd() && !columns.classList.contains("showing-details");
    notingMoves(() => {
      holding(anchor, () => change(seen));
      if (following && !anchor) goToEnd();
    });
    showWayToEnd();
  }

  function drawTimeline() {
    sync(timeline, [...entries, ...follower.entries()], (entry) => timelineEntry(entry, sessionId));
  }

  function drawHistory() {
    entries = history.entries(detail.staged, detail.questions);
    sync(earlier, history.floor.id ? ["earlier"] : [], () => el("button", { onclick: showEarlier }, "Show earlier"));
    drawTimeline();
  }

  function drawAround(seen) {
    const { session, mailbox } = reading;
    const waiting = detail.questions.filter(({ outcome }) => !outcome).length;
    // The timeline has a closed step's decisions. Its cards stay only for someone who is at them.
    cards.drop((card) => isClosed(card) && !seen.includes(card) && !card.holdsTyping);
    arrange(calls, [...cards.values()].some(isClosed) ? [clear, ...cards.nodes] : cards.nodes);
    buttons.update(session, waiting);
    box.update(session, waiting);
    sync(notes, [detail.problem, session.delegated && detail.rootId].filter(Boolean), (note) =>
      note === detail.problem ? errorBox(note) : el("p.box.hint", "This is a sub-agent. Answer, resume and send on its root session, ", sessionLink(note), "."),
    );
    sync(mail, mailbox.items.length ? [mailbox] : [], () => mailList(mailbox, showMore("mail"), { withdrawable: true }), () => "mail");
    const view = { sessionId, showMoreFiles: () => showMore("files") };
    sync(side, panelsOf(reading, detail, isRunning(session.status)), (item) => panel(item, view));
  }

  async function read(signal) {
    try {
      return await get("session", { sessionId, stamp: reading?.session.stamp, after: history.lastId, ...limits }, signal);
    } catch (error) {
      // An id may begin or end with a space, so it is first tried as it was pasted.
      if (![400, 404].includes(error.status) || sessionId === sessionId.trim()) throw error;
      location.replace(sessionUrl(sessionId.trim()));
      return null;
    }
  }

  async function refresh(signal) {
    const now = await read(signal);
    if (now === null) return;
    const { questions, rootId } = now.detail ?? detail;
    const updateCards = await cards.prepare(questions, { rootId }, signal);
    if (now.detail?.history) await history.extend(now.detail.history, signal);
    [reading, detail] = [now, now.detail ?? detail];
    const { failure } = follower;
    follower.catchUp(detail.streamSequence, isRunning(now.session.status) && !detail.problem);
    keepingPlace((seen) => {
      updateCards();
      if (now.detail) drawHistory();
      drawAround(seen);
    });
    if (failure && follower.failure) throw failure;
  }

  const clear = el("div.row", el("button.quiet", { onclick: clearDecided }, "Clear decided"));
  const toEnd = el("button.to-end", { onclick: goToEnd, hidden: "" }, "Go to the latest");
  const showWayToEnd = () => (toEnd.hidden = isAtEnd() || columns.classList.contains("showing-details"));
  addEventListener("scroll", showWayToEnd);

  /** A narrow screen has room for the timeline or the panels, and not for both. */
  function swap() {
    const showing = columns.classList.toggle("showing-details");
    swapper.textContent = showing ? "Timeline" : "Details";
    if (showing) scrollTo(0, 0);
    else goToEnd();
    showWayToEnd();
  }

  function close() {
    follower.close();
    removeEventListener("scroll", showWayToEnd);
  }

  const swapper = el("button.swapper", { onclick: swap }, "Details");
  const columns = el("div.columns", el("div.stack.story", { tabindex: -1 }, earlier, timeline, notes, calls, mail), side);
  const title = el("div.title.pinned", heading(sessionId), swapper, buttons.node);
  return { nodes: [title, columns], footer: [toEnd, box.node], refresh, close, opensAtEnd: true };
}
