// The words for what a call waits for, and for what became of it.

import { el } from "./dom.js";

const AWAITED = { approval: "needs approval", client: "waits for the client's result", signal: "waits for the signal " };
const ENDINGS = {
  timeout: "timed out",
  withdrawn: "withdrawn, because its sub-agent was stopped",
  closed: "closed with no answer, by a stop or a new message",
  asked_again: "asked again",
  gone: "deleted with its session",
};

export const awaited = ({ kind, signalKey }) => [AWAITED[kind], signalKey && el("code", signalKey)];

export function outcomeText({ signalKey, outcome }) {
  const { kind, by, reason, edit } = outcome;
  if (kind in ENDINGS) return signalKey ? `the wait for ${signalKey} was ${kind === "timeout" ? "too long" : "closed"}` : ENDINGS[kind];
  if (kind === "result" || kind === "error") return signalKey ? `the signal ${signalKey} came` : "answered by the client";
  return `${kind}${by ? ` by ${by}` : ""}${edit ? ` with the edit ${JSON.stringify(edit)}` : ""}${reason ? `: ${reason}` : ""}`;
}

/** How a call stands, in a few words. */
export const standing = (call) =>
  el("span.outcome", { "data-outcome": call.outcome?.kind ?? "waiting" }, call.outcome ? outcomeText(call) : awaited(call));
