// A session's status, and the controls that can work on it as it stands.

import { action } from "./actions.js";
import { post } from "./api.js";
import { el, sync } from "./dom.js";
import { badge } from "./parts.js";

export const isRunning = (status) => status === "queued" || status === "active";

function wayOn({ status, delegated }, waiting) {
  if (delegated) return null; // Only its parent drives a sub-agent.
  if (status === "failed") return "Retry";
  // A pause with every answer in is one whose run could not start.
  return status === "interrupted" || (status === "paused" && !waiting) ? "Resume" : null;
}

/** Stop has a place of its own, so that a stop by someone else cannot put Resume under the pointer. */
export function controls(sessionId) {
  const [status, goOn, stop] = [el("span", { role: "status", "aria-label": "Status" }), el("span.slot"), el("span.slot")];
  const button = ({ verb, runId }) =>
    el("button", { onclick: action(async () => void (await post(verb.toLowerCase(), { sessionId, runId }))) }, verb);

  function update(session, waiting) {
    const offer = (slot, verb) => sync(slot, verb ? [{ verb, runId: session.runId }] : [], button);
    sync(status, [session.stopping ? "stopping" : session.status], badge);
    offer(goOn, wayOn(session, waiting));
    offer(stop, (isRunning(session.status) || session.status === "paused") && "Stop");
  }
  return { node: el("div.row.controls", { tabindex: -1 }, status, goOn, stop), update };
}
