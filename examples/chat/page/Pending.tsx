// What is not in the conversation yet.
import { actions, type Draft, filesOf } from "./api";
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
export function Outbox({ chat, onTakeBack }: { chat: DurableChat; onTakeBack: (draft: Draft) => void }) {
  const shown = new Set([...chat.messages, ...(chat.view?.waiting ?? [])].map((one) => one.id));
  const stuck = chat.outbox.some((one) => one.state === "undelivered" && !one.givenUp);
  return chat.outbox
    .filter((one) => one.givenUp || !shown.has(one.id))
    .map((action) => {
      const { id, name, text, state, tries, code, givenUp } = action;
      const files = filesOf(action);
      const typed = text !== undefined;
      const said = [...files.map((file) => file.filename), text].join("\n").trim();
      const words = {
        sending: stuck ? "not delivered yet." : "sending…",
        undelivered: "not delivered yet. Trying again…",
        delivered: "delivered.",
        // If an answer was lost, the repeat is refused because the first try has worked.
        refused: `${tries > 1 ? "not done, unless an earlier try got through" : "not done"}. ${wordsFor(code)}`,
      }[state];
      const doubt =
        state === "delivered" || shown.has(id)
          ? "it arrived all the same, so there is no need to repeat it."
          : "no longer being sent, but it may have arrived. Check before you repeat it.";
      const [label, onClick] =
        givenUp || (state === "refused" && !typed)
          ? ["Dismiss", () => chat.drop(id)]
          : typed
            ? ["Take back", () => (chat.giveUp(id), onTakeBack({ text, files }))]
            : ["Stop trying", () => chat.giveUp(id)];
      const over = givenUp || state === "refused";
      return (
        <article key={id} className="pending outgoing" data-state={givenUp ? "given-up" : state}>
          {said && <p className="bubble">{said}</p>}
          <div className="actions">
            <span className="note" role={over ? "alert" : undefined}>
              {name}: {givenUp ? doubt : words}
            </span>
            {(over || (stuck && state !== "delivered")) && (
              <button className="quiet" onClick={onClick}>
                {label}
              </button>
            )}
          </div>
        </article>
      );
    });
}
