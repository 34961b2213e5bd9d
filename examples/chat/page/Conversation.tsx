import { useEffect, useRef } from "react";
import { type About, actions, type ChatMessage, type Draft } from "./api";
import { Composer, type ComposerHandle } from "./Composer";
import { draftOf, Reply, UserMessage } from "./Messages";
import { Outbox, Waiting } from "./Pending";
import { useAim } from "./useAim";
import { type DurableChat, useDurableChat } from "./useDurableChat";
import { useStored } from "./useStored";
import { wordsFor } from "./words";

const SUGGESTIONS = [
  ["Refund order 1042", "Waits for your approval, even across a restart"],
  ["What is your returns policy?", "A long reply to reload, stop or type over"],
  ["When will it arrive?", "Runs a tool in your browser"],
  ["Send me a label for order 1043", "A tool returns a picture and a file"],
  ["Remind me in 10 seconds", "A timer begins a reply by itself"],
  ["Please fail", "Shows a failure"],
];

/** `lastId` is the chat's last message when Edit was clicked. Saving deletes no turn that has come since. */
type Edit = Draft & { id: string; lastId: string };

export function Conversation({ about }: { about: About }) {
  const chat = useDurableChat();
  const { view, messages, act } = chat;
  const [text, setText] = useStored("draft", "");
  const [edit, setEdit] = useStored<Edit | null>("edit", null);
  const missed = useAim();
  const last = messages.at(-1);
  const idle = !chat.running && !chat.acting && !edit;

  // What becomes of an action is told at the end of the thread, so go there.
  const scroller = useRef<HTMLElement>(null);
  useEffect(() => void (chat.acting && scroller.current?.scrollTo(0, 0)), [chat.acting]);

  const beginEdit = (message: ChatMessage) => setEdit({ ...draftOf(message), id: message.id, lastId: last!.id });
  const composer = useRef<ComposerHandle>(null);
  function takeBack(draft: Draft) {
    setText((typed) => [typed, draft.text].filter(Boolean).join("\n"));
    composer.current?.putBack(draft.files);
  }

  return (
    <>
      {missed && (
        <p className="problem missed" role="alert">
          The chat changed where you pressed, so nothing was done. Please look again.
        </p>
      )}
      <main ref={scroller}>
        <div className="thread" role="log" aria-busy={chat.running}>
          {view?.earlier && (
            <button className="quiet" onClick={() => chat.showEarlier(view.earlier!)}>
              Show earlier messages
            </button>
          )}
          {view && !last && !chat.outbox.length && <Suggestions chat={chat} />}
          {messages.map((message, at) =>
            message.role === "user" ? (
              <UserMessage
                key={message.id}
                message={message}
                mine={message.metadata?.author === about.user}
                editing={message.id === edit?.id}
                onEdit={idle ? () => beginEdit(message) : undefined}
              />
            ) : (
              <Reply
                key={message.id}
                message={message}
                latest={message === last}
                asked={messages[at - 1]?.role === "user"}
                act={idle ? act : undefined}
              />
            ),
          )}
          {chat.running && !chat.problem && (
            <p className="note">{view?.stopping ? "Stopping…" : chat.reconnecting ? "Reconnecting…" : "Working…"}</p>
          )}
          <Waiting chat={chat} />
          <Outbox chat={chat} onTakeBack={takeBack} />
        </div>
      </main>
      <footer>
        {chat.problem && (
          <p className="problem" role="status">
            {wordsFor(chat.problem)}
          </p>
        )}
        <nav className="actions" aria-label="Files">
          {view?.files.map((file) => (
            <a key={file.name} className="button" href={file.url} download={file.name}>
              ↓ {file.name}
            </a>
          ))}
        </nav>
        {edit && (
          <Composer
            label="Edited message"
            verb="Save"
            text={edit.text}
            initialFiles={edit.files}
            maxBytes={about.maxBodyBytes}
            onText={(text) => setEdit({ ...edit, text })}
            onSend={(draft) => (act(actions.edit(edit.id, draft, edit.lastId)), setEdit(null))}
          >
            <button onClick={() => setEdit(null)}>Cancel</button>
          </Composer>
        )}
        <Composer
          ref={composer}
          label="Message"
          verb="Send"
          text={text}
          hidden={edit !== null}
          maxBytes={about.maxBodyBytes}
          onText={setText}
          onSend={(draft) => (act(actions.send(draft)), setText(""))}
        >
          {chat.running && (
            <button key={view!.runId} onClick={() => act(actions.stop(view!.runId!))}>
              Stop
            </button>
          )}
        </Composer>
      </footer>
    </>
  );
}

function Suggestions({ chat }: { chat: DurableChat }) {
  return (
    <section className="suggestions">
      <h2>How can we help?</h2>
      {SUGGESTIONS.map(([text, hint]) => (
        <button key={text} onClick={() => chat.act(actions.send({ text, files: [] }))}>
          <strong>{text}</strong>
          <span className="note">{hint}</span>
        </button>
      ))}
    </section>
  );
}
