// The part of a session's history that the page has: its newest commits, and as many earlier pages as were asked for.

import { get } from "./api.js";

const PAGES_TO_REJOIN = 5;

export class History {
  /** The checkpoint just before the commits that are held. Its id is null when there is nothing earlier. */
  floor = { id: null, version: -1 };
  commits = [];
  runs = new Map();
  questions = new Map();

  constructor(sessionId) {
    this.sessionId = sessionId;
  }

  get lastId() {
    return this.commits.at(-1)?.id;
  }

  #has(id) {
    return id === this.floor.id || this.commits.some((commit) => commit.id === id);
  }

  #before(version, signal) {
    return get("history", { sessionId: this.sessionId, through: version }, signal);
  }

  /** Takes the newest page. After a rewind or a burst of commits, it reads back to a checkpoint that both have. */
  async extend(page, signal) {
    const pages = [page];
    const apart = () => pages[0].floorId !== null && !this.#has(pages[0].floorId);
    while (this.commits.length && apart() && pages.length < PAGES_TO_REJOIN) pages.unshift(await this.#before(pages[0].floorVersion, signal));
    const [{ floorId, floorVersion }] = pages;
    if (floorId === null || apart()) {
      Object.assign(this, { floor: { id: floorId, version: floorVersion }, commits: [], runs: new Map(), questions: new Map() });
    }
    this.commits = [...this.commits.filter(({ version }) => version <= floorVersion), ...pages.flatMap(({ commits }) => commits)];
    pages.forEach((one) => this.#note(one));
  }

  async readEarlier() {
    const { floor } = this;
    const page = await this.#before(floor.version);
    if (floor !== this.floor || page.commits.at(-1)?.id !== floor.id) return; // A rewind has come between.
    this.floor = { id: page.floorId, version: page.floorVersion };
    this.commits = [...page.commits, ...this.commits];
    this.#note(page);
  }

  #note({ runs, questions }) {
    for (const run of runs) this.runs.set(run.runId, run);
    for (const question of questions) this.questions.set(question.toolCallId, question);
  }

  /** The timeline. Each call has its result and its questions, which the open step's `staged` and `open` add to. */
  entries(staged, open) {
    const stored = this.commits.flatMap(({ messages }) => messages);
    const results = new Map([...staged, ...stored].filter(({ role }) => role === "tool").map((one) => [one.parts[0].toolCallId, one]));
    const called = new Set(stored.flatMap(({ parts }) => parts.filter(({ type }) => type === "tool_call").map((call) => call.toolCallId)));
    const questions = new Map([...this.questions, ...open.map((question) => [question.toolCallId, question])]);
    const asked = Map.groupBy(questions.values(), ({ toolCallId }) => toolCallId.split(".")[0]);
    const [starts, ends] = ["startVersion", "endVersion"].map((edge) => Map.groupBy(this.runs.values(), (run) => run[edge]));
    const versions = new Set([...this.commits.map(({ version }) => version), ...starts.keys(), ...ends.keys()]);
    const commits = new Map(this.commits.map((commit) => [commit.version, commit]));
    const clock = new Clock([...this.runs.values()]);
    const entries = [];

    const message = (one) => {
      const seconds = clock.time(one);
      if (one.role === "tool" && called.has(one.parts[0].toolCallId)) return [];
      const calls = one.parts.filter(({ type }) => type === "tool_call").map(({ toolCallId }) => {
        const result = results.get(toolCallId);
        return [toolCallId, { questions: asked.get(toolCallId) ?? [], result, seconds: result && clock.since(one, result) }];
      });
      return [{ ...one, type: "message", key: one.id, seconds, calls: Object.fromEntries(calls) }];
    };
    for (const version of [...versions].filter((one) => one !== null && one > this.floor.version).sort((a, b) => a - b)) {
      for (const { runId, entry, startedAt, takeovers } of starts.get(version) ?? []) {
        entries.push({ type: "run_started", key: `start ${runId}`, entry, startedAt, takeovers });
      }
      if (commits.has(version)) {
        const { messages, ...checkpoint } = commits.get(version);
        entries.push(...messages.flatMap(message), { ...checkpoint, type: "checkpoint", key: checkpoint.id });
      }
      for (const run of ends.get(version) ?? []) entries.push({ ...run, type: "run_ended", key: `end ${run.runId}` });
    }
    return entries;
  }
}

/** Times each reply and result from when its work could begin. */
class Clock {
  #latest = null;

  constructor(runs) {
    this.starts = runs.map(({ startedAt }) => Date.parse(startedAt));
  }

  since(before, message) {
    const at = Date.parse(message.createdAt);
    const began = Math.max(Date.parse(before.createdAt), ...this.starts.filter((start) => start <= at));
    return at >= began ? (at - began) / 1000 : null;
  }

  /** Takes the messages in order. A reply waits for the slowest result before it. */
  time(message) {
    const timed = this.#latest && message.role === "assistant" && !message.metadata.helixAppended;
    const seconds = timed ? this.since(this.#latest, message) : null;
    if (!this.#latest || Date.parse(message.createdAt) > Date.parse(this.#latest.createdAt)) this.#latest = message;
    return seconds;
  }
}
