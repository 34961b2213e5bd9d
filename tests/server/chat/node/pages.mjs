// Chat pages on the real AI SDK, driven from Python: one JSON command a line in, one JSON answer a line out.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";
import React from "react";
import renderer from "react-test-renderer";

const pages = new Map();

/** A hook runs the copy of `ai` that it pins, so its transport and predicates must come from that copy. */
async function load(client) {
  if (!client.startsWith("hook")) return { ai: await import(client) };
  const manifest = createRequire(import.meta.resolve(client)).resolve("ai/package.json");
  const entry = JSON.parse(readFileSync(manifest, "utf8")).exports["."].import;
  return { ai: await import(new URL(entry, pathToFileURL(manifest))), hook: await import(client) };
}

/** Passes on `count` events, then drops the connection and fails as a browser's fetch would. */
function cutAfter(response, count) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  const pull = async (controller) => {
    if (count-- === 0) {
      await reader.cancel();
      await new Promise((resolve) => setTimeout(resolve, 10)); // A stream that fails drops what it has queued.
      return controller.error(new TypeError("network error"));
    }
    while (!text.includes("\n\n")) {
      const { value, done } = await reader.read();
      if (done) return controller.close();
      text += value;
    }
    const end = text.indexOf("\n\n") + 2;
    controller.enqueue(new TextEncoder().encode(text.slice(0, end)));
    text = text.slice(end);
  };
  return new Response(new ReadableStream({ pull }, { highWaterMark: 0 }), response);
}

function plainChat(ai, options) {
  const state = {
    status: "ready",
    messages: options.messages,
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
    snapshot: (value) => structuredClone(value),
  };
  const chat = new (class extends ai.AbstractChat {})({ ...options, state });
  chat.setMessages = (messages) => (chat.messages = messages);
  return chat;
}

async function open({ page: name, client, api, id, messages, resume, ownChat, headers, outputs }) {
  const { ai, hook } = await load(client);
  const page = { posts: 0, started: 0, ended: 0, toolCalls: [], data: [], cut: null, replay: null };
  const fetchAndCut = async (url, init) => {
    if (init.method === "POST" && ++page.posts > 20) throw new Error("The client is posting in a loop.");
    page.started++;
    const cut = page.cut;
    page.cut = null;
    const response = await fetch(url, init).finally(() => page.ended++);
    return cut === null ? response : cutAfter(response, cut);
  };
  const options = {
    id,
    messages,
    transport: new ai.DefaultChatTransport({
      api,
      headers,
      fetch: fetchAndCut,
      prepareReconnectToStreamRequest: () => (page.replay ? { api: `${api}/${id}/stream?replay=${page.replay}` } : {}),
    }),
    sendAutomaticallyWhen: (state) =>
      ai.lastAssistantMessageIsCompleteWithToolCalls(state) ||
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(state),
    onToolCall: ({ toolCall: { toolName: tool, toolCallId } }) => {
      page.toolCalls.push(tool);
      if (tool in outputs) page.chat.addToolOutput({ tool, toolCallId, output: outputs[tool] });
    },
    onData: (part) => page.data.push(part),
    onFinish: ({ finishReason }) => (page.finishReason = finishReason),
  };
  pages.set(name, page);
  if (!hook) {
    page.chat = plainChat(ai, options);
    if (resume) page.chat.resumeStream();
    return;
  }
  const given = ownChat ? { chat: new hook.Chat(options) } : options;
  await new Promise((mounted) => {
    function Page() {
      page.chat = hook.useChat({ ...given, resume });
      React.useEffect(() => mounted(), []);
      return null;
    }
    page.root = renderer.create(React.createElement(Page));
  });
}

/** Lets promises, React and any automatic request have their turn. */
async function settle() {
  for (let turn = 0; turn < 5; turn++) await new Promise((resolve) => setTimeout(resolve, 0));
}

const commands = {
  open,
  call({ page, method, args }) {
    const held = pages.get(page);
    Promise.resolve(held.chat[method](...args)).catch((error) => (held.thrown = String(error)));
  },
  set: ({ page, values }) => void Object.assign(pages.get(page), values),
  async view({ page }) {
    await settle();
    const { chat, posts, started, ended, toolCalls, data, finishReason, thrown } = pages.get(page);
    const { status, messages, error } = chat;
    const busy = started !== ended || status === "submitted" || status === "streaming";
    const seen = { posts, requests: started, toolCalls, data, finishReason: finishReason ?? null };
    return { status, busy, messages, error: thrown ?? error?.message ?? null, ...seen };
  },
  close({ page }) {
    const { chat, root } = pages.get(page);
    chat.stop();
    root?.unmount();
    pages.delete(page);
  },
};

console.error = () => {}; // The test renderer warns that it is deprecated, and the hook logs errors that tests expect.
for await (const line of createInterface({ input: process.stdin })) {
  const command = JSON.parse(line);
  try {
    console.log(JSON.stringify({ result: (await commands[command.do](command)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ failure: error.stack }));
  }
}
process.exit(0);
