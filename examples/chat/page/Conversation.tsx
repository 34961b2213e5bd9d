import { type ChatMessage, stopRun } from "./api";
import { Composer } from "./Composer";
import { Reply, UserMessage } from "./Messages";
import { Problem } from "./Problem";
import { useDurableChat } from "./useDurableChat";

const SUGGESTIONS = [
  ["Refund order 1042", "Waits for your approval, even across a restart"],
  ["What is your returns policy?", "A long reply to reload or stop"],
  ["When will it arrive?", "Runs a tool in your browser"],
  ["Please fail", "Shows an error by its code"],
];

export function Conversation({ id, history }: { id: string; history: ChatMessage[] }) {
  const chat = useDurableChat(id, history);
  const last = chat.messages.at(-1);
  const failure = chat.busy ? undefined : (chat.failure ?? last?.metadata?.error);
  // With no message, this sends the last one again, or retries its reply. Neither can start a second turn.
  const retry = () => chat.sendMessage();

  return (
    <>
      <main>
        <div className="thread" role="log" aria-busy={chat.busy}>
          {!last && <Suggestions onPick={(text) => chat.sendMessage({ text })} />}
          {chat.messages.map((message) =>
            message.role === "user" ? (
              <UserMessage key={message.id} message={message} chat={chat} />
            ) : (
              <Reply key={message.id} message={message} chat={chat} latest={message === last} />
            ),
          )}
          {chat.busy && <p className="note working">{chat.reconnecting ? "Reconnecting" : "Working"}</p>}
          {failure && <Problem failure={failure} onRetry={retry} />}
          {!failure && !chat.busy && last?.role === "user" && !last.metadata?.appended && (
            <button className="quiet" onClick={retry}>
              Not delivered. Send again
            </button>
          )}
        </div>
      </main>
      <Composer busy={chat.busy} onSend={chat.sendMessage} onStop={() => stopRun(id).catch(chat.stop)} />
    </>
  );
}

function Suggestions({ onPick }: { onPick: (text: string) => void }) {
  return (
    <section className="suggestions">
      <h2>How can we help?</h2>
      {SUGGESTIONS.map(([text, hint]) => (
        <button key={text} onClick={() => onPick(text)}>
          <strong>{text}</strong>
          <span className="note">{hint}</span>
        </button>
      ))}
    </section>
  );
}
