// The messages that wait to join a session's history.

import { el } from "./dom.js";
import { moment } from "./parts.js";
import { part } from "./timeline.js";

function waitingMessage({ message, mode, held, at, sentAt }) {
  const author = el("strong.id", message.metadata.helixAuthor ?? (message.role === "user" ? "User" : "Agent"));
  const when = el("span.facts", at ? "due " : "sent ", moment(at ?? sentAt));
  return el("li", el("header", author, el("span.muted", mode, held && ", held by a stop"), when), message.parts.map(part));
}

/** `rest` is the control that leads to the messages which are left out, if there are any. */
export function mailCard({ mail, more }, rest) {
  return el("section.card", { "aria-label": "Waiting mail" }, el("h2", "Waiting mail"), el("ol.stack", mail.map(waitingMessage)), more && rest);
}
