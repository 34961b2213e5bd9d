import { useChat } from "@ai-sdk/react";
import { getToolName, isToolUIPart } from "ai";
import { useEffect, useSyncExternalStore } from "react";
import { actions, type ChatMessage, deliver, replyTransport } from "./api";
import { repeat } from "./repeat";
import { useOutbox } from "./useOutbox";
import { useView } from "./useView";

const BROWSER_TOOLS: Record<string, () => unknown> = {
  time_zone: () => Intl.DateTimeFormat().resolvedOptions().timeZone,
};

function onVisibilityChange(notify: () => void) {
  document.addEventListener("visibilitychange", notify);
  return () => document.removeEventListener("visibilitychange", notify);
}

/** Shows only what the server has: its view, and the reply under way, which the stock hook streams. */
export function useDurableChat() {
  // A browser has few connections for each server, so a hidden tab holds none.
  const visible = useSyncExternalStore(onVisibilityChange, () => !document.hidden);
  const { view, problem, refresh, showEarlier } = useView(visible);
  const stored = view?.messages ?? [];
  const last = stored.at(-1);
  const running = view?.status === "active" || view?.status === "queued";

  const streamId = `${view?.runId} ${last?.id}`;
  const stream = useChat<ChatMessage>({ id: streamId, transport: replyTransport(last?.id), throttle: 50 });
  useEffect(() => {
    if (!running || !visible) return;
    const end = repeat(() => stream.resumeStream().then(refresh));
    return () => void (end(), stream.stop());
  }, [streamId, running, visible]);

  const call = last?.parts
    .filter(isToolUIPart)
    .find((part) => part.state === "input-available" && !part.providerExecuted && getToolName(part) in BROWSER_TOOLS);
  useEffect(() => {
    if (!call) return;
    const answer = actions.answer(call.toolCallId, BROWSER_TOOLS[getToolName(call)]());
    return repeat(() => deliver(answer).then(refresh));
  }, [call?.toolCallId]);

  // A stream begins again from the first step, so it is shown only once it has caught up with what is stored.
  const live = stream.messages.find((message) => message.id === last?.id);
  const ahead = running && last && live && live.parts.length >= last.parts.length;
  const messages = ahead ? stored.with(-1, { ...last, parts: live.parts }) : stored;

  const reconnecting = stream.error !== undefined;
  return { view, messages, running, reconnecting, problem, showEarlier, ...useOutbox(refresh) };
}

export type DurableChat = ReturnType<typeof useDurableChat>;
