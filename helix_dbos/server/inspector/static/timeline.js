// The entries of a session's timeline.

import { action, post } from "./api.js";
import { el } from "./dom.js";
import { badge, count, duration, errorBox, moment, sessionUrl, tokens, value } from "./parts.js";

const facts = (...items) => el("span.facts", items.filter(Boolean).map((item) => el("span", item)));

export function part(item) {
  switch (item.type) {
    case "text":
      return el("p.text", item.text);
    case "reasoning":
      return el("details", el("summary", "Reasoning"), el("p.text.muted", item.text));
    case "file":
      return el("p.muted", `Attached: ${item.filename ?? item.url ?? "a file"} (${item.mediaType})`);
    case "tool_call":
      return el("div.call", "Calls ", el("strong.id", item.toolName), value(item.problem ?? item.arguments));
    case "tool_result":
      return value(item.failed ? item.result.error : item.result);
    default:
      return value(item);
  }
}

function decision({ approved, by, reason }) {
  return `${approved ? "approved" : "denied"}${by ? ` by ${by}` : ""}${reason ? `: ${reason}` : ""}`;
}

function message({ role, parts, metadata, createdAt, seconds }) {
  const { usage, helixApproval, helixSynthetic, helixToolFailed, helixHidden, helixInterrupted, errorDetail } = metadata;
  const name = helixHidden ? "Runtime" : role === "user" ? "User" : "Agent";
  const speaker = role === "tool" ? el("strong.id", parts[0].toolName) : el("strong", name);
  const notes = [
    metadata.helixAuthor && el("span.id", metadata.helixAuthor),
    metadata.helixAppended && el("span.muted", "appended"),
    helixToolFailed && badge("failed"),
    helixInterrupted && badge("interrupted"),
    (errorDetail || helixSynthetic) && el("code", errorDetail?.code ?? helixSynthetic.kind),
    helixApproval && el("span.muted", decision(helixApproval)),
  ];
  return el(
    "li.message",
    { "data-role": role },
    el("header", speaker, notes, facts(usage && tokens(usage), seconds !== null && duration(seconds), moment(createdAt))),
    parts.map(part),
  );
}

function checkpoint({ id, sessionId, version, kind, changes }) {
  const fork = action(async () => {
    location.hash = sessionUrl((await post("fork", { sessionId, checkpointId: id })).sessionId);
  });
  const change = (patch) => el("div.change", el("code", `${patch.op} state${patch.path}`), "value" in patch && value(patch.value));
  const button = el("button.quiet", { onclick: fork, "aria-label": `Fork from checkpoint ${version}` }, "Fork");
  return el("li.checkpoint", changes.map(change), el("div.mark", `checkpoint ${version}, ${kind}`, button));
}

function runEnded({ status, usage, seconds, error, output }) {
  return el(
    "li.ended",
    el("header", badge(status), facts(count(usage.requests, "request"), tokens(usage), duration(seconds))),
    error && errorBox(error),
    output !== null && el("div.call", "Output", value(output)),
  );
}

function runStarted({ number, entry, startedAt, takeovers }) {
  const taken = takeovers > 0 && el("span.badge", { "data-status": "paused" }, count(takeovers, "takeover"));
  return el("li.run", el("header", el("h2", `Run ${number}`), el("span.muted", entry), taken, facts(moment(startedAt))));
}

function live({ speaker, text }) {
  return el("li.message.live", { "data-role": "assistant" }, el("header", el("strong", speaker)), el("p.text", text));
}

const BUILDERS = { message, checkpoint, run_started: runStarted, run_ended: runEnded, live };

export const timelineEntry = (entry) => BUILDERS[entry.type](entry);
