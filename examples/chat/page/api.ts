// Everything that the page knows about the server.
import { DefaultChatTransport, isToolUIPart, type UIMessage } from "ai";

const API = "/api/chat";

export type Failure = { error: string; code: string };
export type ChatMessage = UIMessage<{
  status?: "active" | "completed" | "paused" | "interrupted" | "failed";
  error?: Failure | null;
  author?: string;
  appended?: boolean;
}>;

/** Whether the model may reply to a message: it is a user's, or the app appended it. */
export const opensTurn = (message: ChatMessage) => message.role === "user" || message.metadata?.appended === true;

/** A history leaves out a reply that is under way, or holds it empty. */
export const lacksReply = (history: ChatMessage[]) =>
  history.at(-1)?.role === "user" || history.at(-1)?.metadata?.status === "active";

const chatUrl = (id: string, route: string) => `${API}/${encodeURIComponent(id)}/${route}`;

/** A refused request and a failed run both give `{error, code}`. Anything else never reached the server. */
export function failureOf(error: Error): Failure {
  try {
    const failure = JSON.parse(error.message);
    if (typeof failure.code === "string") return failure;
  } catch {}
  return { error: error.message, code: "network" };
}

export async function loadHistory(id: string): Promise<ChatMessage[]> {
  const response = await fetch(chatUrl(id, "messages"));
  if (!response.ok) throw new Error(await response.text());
  const messages: ChatMessage[] = await response.json();
  // `onToolCall` hears only streams, so a reply that waits for a browser tool is left to be replayed.
  const waits = messages
    .at(-1)
    ?.parts.some((part) => isToolUIPart(part) && part.state === "input-available" && !part.providerExecuted);
  return waits ? messages.slice(0, -1) : messages;
}

/** Settles when the latest request is answered, by which time its run exists. */
let sending: Promise<unknown> = Promise.resolve();

/** The hook's own `stop()` only closes the socket, and the run would go on. So it would if this overtook the send. */
export async function stopRun(id: string) {
  await sending.catch(() => {});
  return fetch(chatUrl(id, "stop"), { method: "POST" });
}

export function makeTransport(latestOpeningId: () => string | undefined) {
  return new DefaultChatTransport<ChatMessage>({
    api: API,
    fetch: (...request) => (sending = fetch(...request)),
    // Lets the server take back the text of a model call that it has to repeat.
    headers: { "X-AI-SDK-Version": "7" },
    // The server has the history, so one message is enough.
    prepareSendMessagesRequest: ({ id, trigger, messageId, messages }) => ({
      body: { id, trigger, messageId, message: messages.find((m) => m.id === messageId) ?? messages.at(-1) },
    }),
    // Asks for the reply even if it has ended since the page last heard of it.
    prepareReconnectToStreamRequest: ({ id }) => ({
      api: `${chatUrl(id, "stream")}?replay=${encodeURIComponent(latestOpeningId() ?? "")}`,
    }),
  });
}
