import { isToolUIPart } from "ai";
import { useState } from "react";
import type { ChatMessage } from "./api";
import { ToolCard } from "./ToolCard";
import type { DurableChat } from "./useDurableChat";

type Props = { message: ChatMessage; chat: DurableChat };

function Author({ message }: { message: ChatMessage }) {
  return message.metadata?.author && <span className="note author">{message.metadata.author}</span>;
}

export function UserMessage({ message, chat }: Props) {
  const [draft, setDraft] = useState<string | null>(null);
  const files = message.parts.filter((part) => part.type === "file");
  const text = message.parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("\n");

  if (draft !== null) {
    const save = () => {
      chat.sendMessage({ text: draft, files, messageId: message.id });
      setDraft(null);
    };
    return (
      <article className="user editing">
        <textarea aria-label="Edited message" autoFocus value={draft} onChange={(e) => setDraft(e.target.value)} />
        <div className="actions">
          <button onClick={() => setDraft(null)}>Cancel</button>
          <button className="primary" disabled={chat.busy || !draft.trim() || draft === text} onClick={save}>
            Save
          </button>
        </div>
      </article>
    );
  }
  return (
    <article className="user">
      <button className="quiet" disabled={chat.busy} onClick={() => setDraft(text)}>
        Edit
      </button>
      <Author message={message} />
      <div className="bubble">
        {files.map((file, at) =>
          file.mediaType.startsWith("image/") ? (
            <img key={at} src={file.url} alt={file.filename ?? "An attached image"} />
          ) : (
            <span key={at} className="badge">
              {file.filename ?? file.mediaType}
            </span>
          ),
        )}
        {text && <p>{text}</p>}
      </div>
    </article>
  );
}

export function Reply({ message, chat, latest }: Props & { latest: boolean }) {
  const status = message.metadata?.status;
  const idle = latest && !chat.busy;
  return (
    <article className="assistant">
      <Author message={message} />
      {message.parts.map((part, at) => {
        if (part.type === "text") return <p key={at}>{part.text}</p>;
        if (isToolUIPart(part)) {
          return <ToolCard key={at} part={part} current={latest} onDecide={chat.addToolApprovalResponse} />;
        }
        if (part.type === "reasoning") {
          return (
            <details key={at} className="note">
              <summary>Reasoning</summary>
              {part.text}
            </details>
          );
        }
        if (part.type === "data-resume-rejected") {
          return (
            <div key={at} className="note">
              Your answer was not used. {(part.data as { error: string }).error}
            </div>
          );
        }
        return null;
      })}
      <div className="actions">
        {status === "interrupted" && <span className="note">Stopped</span>}
        {status === "failed" && !latest && <span className="note">Failed</span>}
        {idle && status === "interrupted" && (
          <button className="quiet" onClick={() => chat.sendMessage()}>
            Continue
          </button>
        )}
        {idle && (status === "completed" || status === "interrupted") && (
          <button className="quiet" onClick={() => chat.regenerate()}>
            Regenerate
          </button>
        )}
      </div>
    </article>
  );
}
