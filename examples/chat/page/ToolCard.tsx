import { type DynamicToolUIPart, type FileUIPart, getToolName, type ToolUIPart } from "ai";
import { type Action, actions } from "./api";
import { Attachment } from "./Content";

type Props = {
  part: ToolUIPart | DynamicToolUIPart;
  files?: FileUIPart[];
  /** Whether its reply has ended, so that the call cannot be running. */
  ended: boolean;
  act?: (action: Action) => void;
};

// A failed call's `errorText` is written for the model, which then explains it in its own words.
const LABELS: Record<string, string> = {
  "approval-requested": "Needs approval",
  "output-available": "Done",
  "output-error": "Did not finish",
  "output-denied": "Denied",
  waiting: "Waiting",
};

function show(value: unknown): string {
  if (value === null || typeof value !== "object") return String(value);
  return Object.entries(value)
    .map(([key, item]) => `${key}: ${typeof item === "string" ? item : JSON.stringify(item)}`)
    .join(" · ");
}

export function ToolCard({ part, files, ended, act }: Props) {
  // The server gives this output to a call that another call's approval holds up.
  const state = part.output === "Waiting for an approval." ? "waiting" : part.state;
  const decide = (approved: boolean) => act?.(actions.decide(part.toolCallId, approved));
  return (
    <section className="tool" data-state={state}>
      <div className="title">
        <code>{getToolName(part)}</code>
        <span className="note">{show(part.input ?? {})}</span>
        <span className="badge">{LABELS[state] ?? (ended ? "Did not finish" : "Running")}</span>
      </div>
      {state === "output-available" && !files && <div className="result">{show(part.output)}</div>}
      {files?.map((file, at) => <Attachment key={at} file={file} />)}
      {state === "approval-requested" && (
        <div className="actions">
          <button className="primary" disabled={!act} onClick={() => decide(true)}>
            Approve
          </button>
          <button disabled={!act} onClick={() => decide(false)}>
            Deny
          </button>
        </div>
      )}
    </section>
  );
}
