// The card of one call. It is built once, so its buttons always mean the call that it shows.

import { action } from "./actions.js";
import { get, post } from "./api.js";
import { el, sync } from "./dom.js";
import { draft } from "./drafts.js";
import { editor } from "./editor.js";
import { outcomeText, standing } from "./outcomes.js";
import { clipped, moment, sessionLink, sessionUrl, value } from "./parts.js";

const NAMED_CHARS = 160;

/** An id can be asked about twice, so the time belongs to a call's identity. */
export const keyOf = ({ sessionId, toolCallId, createdAt }) => JSON.stringify([sessionId, toolCallId, createdAt]);

export class Card {
  /** A view may fill this with what else helps to decide. */
  background = el("div.background");
  #decide = el("div.decide", { tabindex: -1 });
  #standing = el("span");
  #reason = el("input", { "aria-label": "Reason for denying", placeholder: "Reason for denying (optional)" });
  #editor = null;
  #draft;

  /** A sub-agent's call is answered on `rootId`. A `linked` card names its session. */
  constructor(call, { linked = false, rootId = call.sessionId } = {}) {
    this.call = { ...call, outcome: null };
    this.#draft = draft("call", keyOf(call));
    this.node = el(
      "article.card.pending",
      { "aria-label": `Call of ${call.toolName}` },
      el(
        "header",
        el("strong.id", call.toolName),
        this.#standing,
        linked && sessionLink(call.sessionId),
        el("span.facts", "since ", moment(call.createdAt), call.expiresAt && [", until ", moment(call.expiresAt)]),
      ),
      value(call.arguments, { whole: true }),
      call.editError && el("p.box.error", `The tool refused the last edit: ${call.editError}`),
      this.background,
      this.#decide,
    );
    if (call.kind === "approval" && rootId === call.sessionId) this.#offerDecision();
    else if (rootId !== call.sessionId) this.#decide.append(el("a", { href: sessionUrl(rootId) }, "Answer this on the root session"));
    sync(this.#standing, [this.call], standing);
    this.update(call);
  }

  get holdsTyping() {
    return this.#draft.read() !== null;
  }

  /** Shows what became of the call, in the room that its controls had. `now` may be a later call with its id. */
  update(now) {
    const outcome = !now ? { kind: "gone" } : now.createdAt === this.call.createdAt ? now.outcome : { kind: "asked_again" };
    if (this.call.outcome || !outcome) return;
    this.call = { ...this.call, outcome };
    const typed = this.#draft.read();
    const unsent = typed && [typed.reason, typed.edit && JSON.stringify(typed.edit)].filter(Boolean).join(" ");
    if (this.node.isConnected) this.node.style.minHeight = `${this.node.getBoundingClientRect().height}px`;
    if (this.#decide.contains(document.activeElement)) this.#decide.focus({ preventScroll: true });
    this.node.classList.replace("pending", "decided");
    this.#standing.replaceChildren();
    const verdict = el("p.row", standing(this.call), outcome.at && el("span.muted", moment(outcome.at)));
    if (unsent) verdict.append(el("span.muted", `Not sent: ${unsent}`));
    this.#decide.replaceChildren(verdict);
  }

  /** Asks what became of a call that is no longer listed. */
  async lookUp(signal) {
    const { sessionId, toolCallId, outcome } = this.call;
    return outcome ? this.call : (await get("call", { sessionId, toolCallId }, signal)).call;
  }

  #offerDecision() {
    const typed = this.#draft.read();
    const approve = el("button.primary", { onclick: action(() => this.#answer(true)) }, "Approve");
    const deny = el("button.danger", { onclick: action(() => this.#answer(false)) }, "Deny");
    const edit = el("button", { onclick: () => setEditing(this.#editor ? null : {}) }, "Edit");
    const setEditing = (fields) => {
      this.#editor?.node.remove();
      this.#editor = fields && editor(this.call, fields);
      if (this.#editor) this.#decide.prepend(this.#editor.node);
      edit.textContent = this.#editor ? "Discard edit" : "Edit";
      this.#saveDraft();
    };
    this.#decide.append(el("div.row", approve, this.call.editable.length > 0 && edit, this.#reason, deny));
    this.#decide.oninput = () => this.#saveDraft();
    this.#reason.value = typed?.reason ?? "";
    setEditing(typed?.edit ?? null);
  }

  #saveDraft() {
    const [reason, edit] = [this.#reason.value, this.#editor?.typed() ?? {}];
    const edited = Object.keys(edit).length > 0;
    this.#draft.write(reason || edited ? { reason, edit: edited ? edit : null } : null);
  }

  async #answer(approved) {
    const { sessionId, toolCallId, toolName, createdAt: askedAt } = this.call;
    const given = approved ? { arguments: this.#editor?.changes() } : { reason: this.#reason.value || null };
    const { status, call } = await post("answer", { sessionId, toolCallId, askedAt, approved, ...given });
    const accepted = status === "accepted";
    const shown = JSON.stringify(accepted ? { ...this.call.arguments, ...given.arguments } : this.call.arguments);
    const named = `${toolName} ${clipped(shown, NAMED_CHARS)} in session ${sessionId}`;
    if (accepted) this.#draft.write(null);
    this.update(call);
    if (accepted) return `${approved ? "Approved" : "Denied"} ${named}.`;
    return `Nothing changed: ${named} was ${this.call.outcome ? outcomeText(this.call) : "no longer waiting"}.`;
  }
}

/** Cards in the order in which their calls were first seen, so that a new one never takes an old one's place. */
export class Cards extends Map {
  /** Reads what became of the cards that `calls` lacks. Returns the function that brings them all up to date. */
  async prepare(calls, options, signal) {
    const listed = new Map(calls.map((call) => [keyOf(call), call]));
    for (const [key, card] of this) if (!listed.has(key)) listed.set(key, await card.lookUp(signal));
    return () => {
      for (const call of calls) if (!this.has(keyOf(call))) this.set(keyOf(call), new Card(call, options));
      for (const [key, card] of this) card.update(listed.get(key));
    };
  }

  get nodes() {
    return [...this.values()].map((card) => card.node);
  }

  drop(isDone) {
    for (const [key, card] of this) if (isDone(card)) this.delete(key);
  }
}
