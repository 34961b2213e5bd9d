// The entries of a session's timeline.

import { action } from "./actions.js";
import { post } from "./api.js";
import { el } from "./dom.js";
import { outcomeText, standing } from "./outcomes.js";
import { badge, bytes, count, dollars, download, duration, errorBox, facts, moment, sessionUrl, tokens, value } from "./parts.js";

const took = (seconds) => typeof seconds === "number" && duration(seconds);
const used = (usage) => (usage ? [tokens(usage), usage.cost && dollars(usage.cost)] : []);

export function part(item, sessionId) {
  switch (item.type) {
    case "text":
      return el("p.text", item.text);
    case "reasoning":
      return el("details", el("summary", "Reasoning"), el("p.text.muted", item.text));
    case "file": {
      const name = item.filename ?? item.url ?? "a file";
      const about = ` (${item.mediaType}${item.digest ? `, ${bytes(item.size)}` : ""})`;
      return el("p.muted.text", "Attached: ", item.digest ? download(name, { sessionId, digest: item.digest }) : name, about);
    }
    case "tool_result":
      return value(item.failed ? item.result.error : item.result);
    default:
      return value(item);
  }
}

/** A tool's message. `decided` says that its decision is already shown above it. */
function result({ parts, metadata }, seconds, sessionId, decided) {
  const { helixApproval: approval, helixSynthetic, helixToolFailed, helixHandoff, helixLargeResult: large, errorDetail } = metadata;
  const outcome = approval && { kind: approval.approved ? "approved" : "denied", ...approval, edit: approval.arguments };
  const notes = [
    helixToolFailed && badge("failed"),
    (errorDetail || helixSynthetic) && el("code", errorDetail?.code ?? helixSynthetic.kind),
    helixHandoff && el("span.badge", `handed to ${helixHandoff}`),
    outcome && !decided && el("span", outcomeText({ outcome })),
  ];
  return el(
    "div.result",
    el("header", "Result of ", el("strong.id", parts[0].toolName), notes, facts(took(seconds))),
    parts.map((one) => part(one, sessionId)),
    large && download(`The whole result (${bytes(large.size)})`, { sessionId, digest: large.digest }),
  );
}

function call(item, { questions, result: answer, seconds }, sessionId) {
  const isOwn = (question) => question.toolCallId === item.toolCallId || (question.kind === "signal" && question.toolName === item.toolName);
  const own = questions.filter(isOwn);
  const lifted = (question) =>
    el("div.lifted", el("header", "Its sub-agent calls ", el("strong.id", question.toolName), standing(question)), value(question.arguments));
  return el(
    "div.call",
    { role: "group", "aria-label": `Call ${item.toolName}` },
    el("header", "Calls ", el("strong.id", item.toolName), own.map(standing)),
    value(item.problem ?? item.arguments),
    questions.filter((question) => !isOwn(question)).map(lifted),
    answer && result(answer, seconds, sessionId, own.length > 0),
  );
}

function message(entry, sessionId) {
  const { role, parts, metadata, createdAt, seconds, calls } = entry;
  if (role === "tool") return el("li.message", { "data-role": role }, result(entry, null, sessionId, false));
  const notes = [
    metadata.helixAuthor && el("span.id", metadata.helixAuthor),
    metadata.helixAppended && el("span.muted", "appended"),
    metadata.helixInterrupted && badge("interrupted"),
    metadata.finishReason === "length" && el("span.muted", "cut short by the token limit"),
  ];
  const speaker = el("strong", metadata.helixHidden ? "Runtime" : role === "user" ? "User" : "Agent");
  return el(
    "li.message",
    { "data-role": role },
    el("header", speaker, notes, facts(...used(metadata.usage), took(seconds), moment(createdAt))),
    parts.map((one) => (one.type === "tool_call" ? call(one, calls[one.toolCallId], sessionId) : part(one, sessionId))),
  );
}

export function compactionNote({ base, cleared, summary }) {
  return [
    summary && el("details", el("summary", `A summary stands for the first ${count(base, "message")}`), el("p.text", summary)),
    cleared > base && el("p.muted", `The model is not sent the long results of messages ${base + 1} to ${cleared}.`),
  ];
}

function checkpoint({ id, version, kind, changes, compaction, missing, messageCount }, sessionId) {
  const fork = action(async () => {
    location.hash = sessionUrl((await post("fork", { sessionId, checkpointId: id })).sessionId);
  });
  const change = (patch) => el("div.change", el("code", `${patch.op} state${patch.path}`), "value" in patch && value(patch.value));
  const button = el("button.quiet", { onclick: fork, "aria-label": `Fork from checkpoint ${version}` }, "Fork");
  return el(
    "li.checkpoint",
    missing > 0 && errorBox({ code: "state_history_incomplete", message: `${count(missing, "message")} here cannot be read.` }),
    compaction && el("div.card", compactionNote(compaction)),
    changes.map(change),
    el("div.mark", `checkpoint ${version}, ${kind}`, messageCount > 0 && button),
  );
}

function runEnded({ status, usage, startedAt, endedAt, error, output }) {
  const seconds = (Date.parse(endedAt) - Date.parse(startedAt)) / 1000;
  return el(
    "li.ended",
    el("header", badge(status), facts(count(usage.requests, "request"), ...used(usage), duration(seconds))),
    error && errorBox(error),
    output !== null && el("div.call", "Output", value(output)),
  );
}

function runStarted({ entry, startedAt, takeovers }) {
  const taken = takeovers > 0 && el("span.badge", { "data-status": "paused" }, count(takeovers, "takeover"));
  return el("li.run", el("header", el("h2", "Run"), el("span.muted", entry), taken, facts(moment(startedAt))));
}

function live({ speaker, text }) {
  return el("li.message.live", { "data-role": "assistant" }, el("header", el("strong", speaker)), el("p.text", text));
}

const BUILDERS = { message, checkpoint, run_started: runStarted, run_ended: runEnded, live };

export const timelineEntry = (entry, sessionId) => BUILDERS[entry.type](entry, sessionId);
