import { Chat, useChat } from "@ai-sdk/react";
import { lastAssistantMessageIsCompleteWithApprovalResponses, lastAssistantMessageIsCompleteWithToolCalls } from "ai";
import { useEffect, useState } from "react";
import { type ChatMessage, failureOf, lacksReply, loadHistory, makeTransport, opensTurn } from "./api";

const DROPPED = ["network", "transport_stream_drop", "stream_truncated"];

function makeChat(id: string, messages: ChatMessage[]) {
  let behind = false;
  const chat: Chat<ChatMessage> = new Chat({
    id,
    messages,
    transport: makeTransport(() => chat.messages.findLast(opensTurn)?.id),
    sendAutomaticallyWhen: (state) =>
      lastAssistantMessageIsCompleteWithToolCalls(state) || lastAssistantMessageIsCompleteWithApprovalResponses(state),
    onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
      if (toolName !== "time_zone") return;
      // Not awaited: it would wait for this very callback to end.
      chat.addToolOutput({ tool: toolName, toolCallId, output: Intl.DateTimeFormat().resolvedOptions().timeZone });
    },
    // A message from elsewhere, such as a timer's, ends this stream, and the run goes on in a new reply.
    onData: ({ type }) => void (behind ||= type === "data-message-added"),
    onFinish: async () => {
      if (!behind) return;
      chat.messages = await loadHistory(id);
      behind = false;
      if (lacksReply(chat.messages)) await chat.resumeStream();
    },
  });
  return chat;
}

/** The stock hook, picking up a reply after a reload, a lost connection or a deploy. */
export function useDurableChat(id: string, history: ChatMessage[]) {
  const [chat] = useState(() => makeChat(id, history));
  const hook = useChat({ chat, resume: lacksReply(history) });
  const failure = hook.error && failureOf(hook.error);
  const reconnecting = failure !== undefined && DROPPED.includes(failure.code);

  useEffect(() => {
    if (!reconnecting) return;
    const timer = setTimeout(chat.resumeStream, 1000);
    return () => clearTimeout(timer);
  }, [chat, reconnecting, hook.error]);

  const busy = reconnecting || hook.status === "submitted" || hook.status === "streaming";
  return { ...hook, busy, reconnecting, failure: reconnecting ? undefined : failure };
}

export type DurableChat = ReturnType<typeof useDurableChat>;
