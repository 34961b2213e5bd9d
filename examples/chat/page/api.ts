// Everything that the page knows about the server.
import { DefaultChatTransport, type FileUIPart, generateId, type UIMessage } from "ai";

export const API = "/api";

// The chat's id is in the address, so a reload or a second tab comes back to it.
export const chatId = new URLSearchParams(location.search).get("chat") || generateId();
const CHAT = `/chat/${encodeURIComponent(chatId)}`;

type Status = "queued" | "active" | "completed" | "paused" | "interrupted" | "failed";

export type ChatMessage = UIMessage<{
  status?: Status;
  error?: { code: string } | null;
  finishReason?: "length";
  author?: string;
  /** What each tool call returned, by its id. */
  files?: Record<string, FileUIPart[]>;
}>;

export type View = {
  revision: string;
  status: Status | null;
  runId: string | null;
  stopping: boolean;
  messages: ChatMessage[];
  earlier: string | null;
  waiting: { id: string; text: string; files: string[]; held: boolean }[];
  files: { name: string; url: string }[];
};

export type About = { model: string | null; user: string; maxBodyBytes: number };

/** A request that the server has turned down, for the reason in `message`. After any other error, try again. */
export class Refusal extends Error {}

async function request(path: string, init: RequestInit & { body?: string } = {}) {
  // A request that hangs is given up, with a second more for each 20 KB that it uploads.
  const signal = AbortSignal.timeout(10_000 + Math.ceil((init.body?.length ?? 0) / 20));
  const response = await fetch(API + path, { ...init, signal });
  if (response.ok) return response;
  if (response.status === 413) throw new Refusal("state_size_exceeded");
  const { code } = await response.json().catch(() => ({}));
  throw response.status >= 500 || response.status === 429 ? new Error(code) : new Refusal(code);
}

/** The last turns, or those `before` a page. Gives nothing if the chat is still at the revision `unless`. */
export async function readView(query: { unless: string } | { before: string }): Promise<View | undefined> {
  const response = await request(`${CHAT}/view?${new URLSearchParams(query)}`);
  return response.status === 204 ? undefined : response.json();
}

/** Reads a reply from its first word. */
export const replyTransport = (replyId = "") =>
  new DefaultChatTransport<ChatMessage>({
    // Lets the server take back the text of a model call that it has to repeat.
    headers: { "X-AI-SDK-Version": "7" },
    prepareReconnectToStreamRequest: () => ({ api: `${API}${CHAT}/stream?replay=${encodeURIComponent(replyId)}` }),
  });

/** Something that the customer has done. Each names what it is about, so it is safe to send late, or twice. */
export type Action = { id: string; name: string; text?: string; path: string; body: object; headers?: object };
export type Draft = { text: string; files: FileUIPart[] };

const toChat = (name: string, body: object): Action => ({
  id: generateId(),
  name,
  path: "/chat",
  body: { id: chatId, ...body },
});
const toSession = (name: string, path: string, body: object): Action => ({
  id: generateId(),
  name,
  path,
  body: { sessionId: chatId, ...body },
});
const userMessage = (id: string, { text, files }: Draft) => ({
  id,
  role: "user",
  parts: [...files, ...(text.trim() ? [{ type: "text", text }] : [])],
});

export const actions = {
  send: (draft: Draft, id = generateId()): Action => ({
    ...toChat("Your message", { message: userMessage(id, draft) }),
    id,
    text: draft.text,
  }),
  // With `lastMessageId`, the server refuses to delete turns that this tab has not shown.
  edit: (messageId: string, draft: Draft, lastMessageId: string): Action => ({
    ...toChat("Your edit", { messageId, lastMessageId, message: userMessage(messageId, draft) }),
    text: draft.text,
  }),
  regenerate: (replyId: string) =>
    toChat("Regenerate", { trigger: "regenerate-message", messageId: replyId, lastMessageId: replyId }),
  goOn: (name: string, replyId: string) => toChat(name, { message: { id: replyId, role: "assistant", parts: [] } }),
  stop: (runId: string): Action => ({
    ...toSession("Stop", `${CHAT}/stop`, {}),
    headers: { "X-Run-Id": runId },
  }),
  decide: (toolCallId: string, approved: boolean) =>
    toSession(approved ? "Approve" : "Deny", "/submit-tool-result", { toolCallId, approved }),
  withdraw: (messageId: string) => toSession("Withdraw", "/withdraw", { messageId }),
  answer: (toolCallId: string, result: unknown) => toSession("Answer", "/submit-tool-result", { toolCallId, result }),
};

/** The attachments of a message or an edit. */
export function filesOf({ body }: Action) {
  return (body as { message?: ChatMessage }).message?.parts.filter((part) => part.type === "file") ?? [];
}

/** Resolves once the server has stored an action. */
export async function deliver({ path, body, headers }: Action) {
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...headers },
    body: JSON.stringify(body),
  });
  // Every tab reads replies in the same way, whoever began them, so this copy is not needed.
  if (path === "/chat") return response.body?.cancel().catch(() => {});
  const { status = "accepted", withdrawn = true } = await response.json();
  if (status !== "accepted") throw new Refusal("already_answered");
  if (!withdrawn) throw new Refusal("no_longer_waiting");
}
