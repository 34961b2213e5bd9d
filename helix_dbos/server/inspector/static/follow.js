// Following a run, for the text that has come since the session was last read.

import { get } from "./api.js";

const POLL_MS = 250;

export class Follower {
  /** Why the text may be behind, if it may. */
  failure = null;
  #chunks = [];
  #cursor = 0;
  #polling = null;

  /** `onText` is called when there is more live text, and `onCommit` when the session should be read again. */
  constructor(sessionId, onText, onCommit) {
    Object.assign(this, { sessionId, onText, onCommit });
  }

  /** Takes a reading of the session: drops what it covers, and follows its run if there is one. */
  catchUp(streamSequence, running) {
    if (!running) return this.close();
    this.#chunks = this.#chunks.filter((chunk) => chunk.sequence > streamSequence);
    this.#cursor = Math.max(this.#cursor, streamSequence);
    if (this.#polling === null) this.#poll((this.#polling = new AbortController()).signal);
  }

  async #poll(signal) {
    while (!signal.aborted) {
      try {
        if (!document.hidden) this.#take(await get("live", { sessionId: this.sessionId, after: this.#cursor }, signal));
        this.failure = null;
      } catch (error) {
        if (signal.aborted) return;
        this.failure = error;
        this.#polling = null; // The next reading that succeeds begins again.
        return;
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  #take({ chunks, cursor, committed }) {
    for (const chunk of chunks.filter(({ sequence }) => sequence > this.#cursor)) {
      const { type, agentId, atSequence = 0 } = chunk;
      if (type === "rewound") this.#chunks = this.#chunks.filter((old) => old.agentId !== agentId || old.sequence <= atSequence);
      else this.#chunks.push(chunk);
    }
    this.#cursor = Math.max(this.#cursor, cursor);
    if (chunks.length) this.onText();
    if (committed) this.onCommit();
  }

  /** Timeline entries for the text that is not stored yet: one for each agent, step and kind. */
  entries() {
    const entries = new Map();
    for (const { type, agentId, agentType, step, delta, name, data } of this.#chunks) {
      const key = JSON.stringify([agentId, step, type]);
      const doing = { thinking: ", thinking", custom: ", events" }[type] ?? "";
      const speaker = (agentId === this.sessionId ? "Agent" : `Sub-agent ${agentType}`) + doing;
      const entry = entries.get(key) ?? { type: "live", key, speaker, text: "" };
      entry.text += delta ?? `${name} ${JSON.stringify(data ?? null)}\n`;
      entries.set(key, entry);
    }
    return [...entries.values()];
  }

  close() {
    this.#polling?.abort();
    [this.#polling, this.#chunks, this.#cursor, this.failure] = [null, [], 0, null];
  }
}
