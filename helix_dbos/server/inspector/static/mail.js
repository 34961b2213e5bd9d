// The messages and timers that wait to join a session's history.

import { action } from "./actions.js";
import { post } from "./api.js";
import { el } from "./dom.js";
import { facts, moment } from "./parts.js";
import { part } from "./timeline.js";

function withdrawButton(sessionId, messageId) {
  const onclick = action(async () => {
    const { withdrawn } = await post("withdraw", { sessionId, messageId });
    return withdrawn ? "The message is withdrawn." : "Nothing changed: the message was no longer waiting.";
  });
  return el("button.quiet", { onclick }, "Withdraw");
}

function waitingMessage({ sessionId, message, mode, held, at, sentAt, key, unlessMessage }, withdrawable) {
  const author = message.metadata.helixAuthor ?? (at ? "Timer" : message.role === "user" ? "User" : "Agent");
  const notes = [mode, held && "held by a stop", key && `key ${key}`, unlessMessage && "unless a message comes first"];
  return el(
    "li",
    el(
      "header",
      el("strong.id", author),
      el("span.muted", notes.filter(Boolean).join(", ")),
      facts([at ? "due " : "sent ", moment(at ?? sentAt)]),
      withdrawable && withdrawButton(sessionId, message.id),
    ),
    message.parts.map((one) => part(one, sessionId)),
  );
}

/** `rest` is the control that leads to the messages which are left out, if there are any. */
export function mailList({ items, nextCursor }, rest, { withdrawable = false } = {}) {
  const messages = el("ol.stack", items.map((mail) => waitingMessage(mail, withdrawable)));
  return el("section.card.mail", { "aria-label": "Waiting mail" }, el("h2", "Waiting mail"), messages, nextCursor && rest);
}
