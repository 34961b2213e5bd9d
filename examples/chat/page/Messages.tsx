import { isToolUIPart } from "ai";
import { type Action, actions, type ChatMessage, type Draft } from "./api";
import { Attachment, Markdown } from "./Content";
import { ToolCard } from "./ToolCard";
import { wordsFor } from "./words";

export const draftOf = (message: ChatMessage): Draft => ({
  text: message.parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("\n"),
  files: message.parts.filter((part) => part.type === "file"),
});

function Author({ message }: { message: ChatMessage }) {
  return message.metadata?.author && <span className="note author">{message.metadata.author}</span>;
}

type UserProps = { message: ChatMessage; mine: boolean; editing: boolean; onEdit?: () => void };

/** A timer's message, or a colleague's, is set apart from the customer's own. */
export function UserMessage({ message, mine, editing, onEdit }: UserProps) {
  const { text, files } = draftOf(message);
  return (
    <article className={mine ? "user" : "user other"} aria-current={editing}>
      {mine ? (
        <button className="quiet" disabled={!onEdit} onClick={onEdit}>
          Edit
        </button>
      ) : (
        <Author message={message} />
      )}
      <div className="bubble">
        {files.map((file, at) => (
          <Attachment key={at} file={file} />
        ))}
        {text && <p>{text}</p>}
      </div>
    </article>
  );
}

/** `asked` says that a user's message comes just before. `act` is left out while nothing may be clicked. */
type ReplyProps = { message: ChatMessage; latest: boolean; asked: boolean; act?: (action: Action) => void };

export function Reply({ message, latest, asked, act }: ReplyProps) {
  const { status, error, files, finishReason } = message.metadata ?? {};
  const ended = status !== "active" && status !== "paused";
  const offer = (action: Action) => (
    <button className="quiet" disabled={!act} onClick={() => act?.(action)}>
      {action.name}
    </button>
  );
  return (
    <article className="assistant">
      <Author message={message} />
      {message.parts.map((part, at) => {
        if (part.type === "text") return <Markdown key={at} text={part.text} />;
        if (isToolUIPart(part)) {
          const id = part.toolCallId;
          return <ToolCard key={id} part={part} files={files?.[id]} ended={ended} act={act} />;
        }
        if (part.type !== "reasoning") return null;
        return (
          <details key={at} className="note">
            <summary>Reasoning</summary>
            {part.text}
          </details>
        );
      })}
      {status === "failed" && (
        <p className="problem" role={latest ? "alert" : undefined} data-code={error?.code}>
          This reply failed. {wordsFor(error?.code)}
        </p>
      )}
      <div className="actions">
        {finishReason === "length" && <span className="note">Cut short at the length limit</span>}
        {status === "interrupted" && <span className="note">Stopped</span>}
        {latest && status === "failed" && offer(actions.goOn("Try again", message.id))}
        {latest && status === "interrupted" && offer(actions.goOn("Continue", message.id))}
        {latest && asked && ended && offer(actions.regenerate(message.id))}
      </div>
    </article>
  );
}
