// What is not in the conversation yet.
import { actions } from "./api";
import type { DurableChat } from "./useDurableChat";
import { wordsFor } from "./words";

/** Messages that the server has, and the agent has yet to read. */
export function Waiting({ chat }: { chat: DurableChat }) {
  return chat.view?.waiting.map((mail) => (
    <article key={mail.id} className="pending waiting">
      <p className="bubble">{[...mail.files, mail.text].join("\n").trim()}</p>
      <div className="actions">
        <span className="note">{mail.held ? "Held by Stop. It goes in with your next message." : "Waiting"}</span>
        <button className="quiet" disabled={chat.acting} onClick={() => chat.act(actions.withdraw(mail.id))}>
          Withdraw
        </button>
      </div>
    </article>
  ));
}

/** Actions that the server does not have, or has turned down. */
export function Outbox({ chat, onTakeBack }: { chat: DurableChat; onTakeBack: (text: string) => void }) {
  const shown = new Set([...chat.messages, ...(chat.view?.waiting ?? [])].map((one) => one.id));
  const stuck = chat.outbox.some((one) => one.state === "undelivered");
  return chat.outbox
    .filter((one) => !shown.has(one.id))
    .map(({ id, name, text, state, tries, code }) => {
      const words = {
        sending: stuck ? "not delivered yet." : "sending…",
        undelivered: "not delivered yet. Trying again…",
        delivered: "delivered.",
        // If an answer was lost, the repeat is refused because the first try has worked.
        refused: `${tries > 1 ? "not done, unless an earlier try got through" : "not done"}. ${wordsFor(code)}`,
      }[state];
      return (
        <article key={id} className="pending outgoing" data-state={state}>
          {text && <p className="bubble">{text}</p>}
          <div className="actions">
            <span className="note" role={state === "refused" ? "alert" : undefined}>
              {name}: {words}
            </span>
            {(state === "refused" || (stuck && state !== "delivered")) && (
              <button className="quiet" onClick={() => (chat.drop(id), onTakeBack(text ?? ""))}>
                {text ? "Take back" : state === "refused" ? "Dismiss" : "Stop trying"}
              </button>
            )}
          </div>
        </article>
      );
    });
}
