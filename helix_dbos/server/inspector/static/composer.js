// The box in which an operator writes a message.

import { action } from "./actions.js";
import { post } from "./api.js";
import { el, sync } from "./dom.js";
import { draft } from "./drafts.js";
import { count, sessionUrl } from "./parts.js";
import { goToEnd } from "./place.js";

const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const ALREADY = {
  waiting: "The message had already arrived and is waiting, so it was not sent again.",
  delivered: "The message had already been delivered, so nothing more was done.",
};

/** A text area whose text stays until the server has it. One text has one key, so a second try cannot send it twice. */
function messageBox(label, ...names) {
  const saved = draft(...names);
  /** The texts that were tried since the last one that is known to have gone, each with its key. */
  const tried = draft("tried", ...names);
  let busy = false;
  const node = el("textarea", { "aria-label": label, placeholder: label, rows: 1, required: "" });
  const save = () => saved.write(node.value ? { text: node.value } : null);
  node.value = saved.read()?.text ?? "";
  node.oninput = save;
  node.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    node.form.requestSubmit();
  };
  async function send(path, body) {
    if (busy) throw new Error("The message is still being sent, so nothing more was done.");
    const [message, keys] = [node.value, new Map(tried.read())];
    const key = keys.get(message) ?? newKey();
    tried.write([...keys.set(message, key)]);
    busy = true;
    const answer = await post(path, { ...body, message, key }).finally(() => (busy = false));
    if (answer.earlier === "withdrawn") {
      tried.write([...keys].filter(([text]) => text !== message));
      throw new Error("Nothing was sent: this message had already arrived, and was withdrawn. Send it again if you still want it to go.");
    }
    tried.write(null);
    if (node.value.startsWith(message)) node.value = node.value.slice(message.length); // More may have been typed.
    save();
    return answer;
  }
  return { node, send };
}

export function starter(agent) {
  const box = messageBox(`Start a session with ${agent}`, "start");
  const onsubmit = action(async () => {
    location.hash = sessionUrl((await box.send("start", {})).sessionId);
  });
  return el("form.row.composer", { onsubmit }, box.node, el("button.primary", "Send"));
}

/** `update` takes the session as the page shows it, and how many of its calls wait. */
export function composer(sessionId) {
  const box = messageBox("Send a message", "message", sessionId);
  const modes = [el("option", { value: "steer" }, "Steer"), el("option", { value: "queue" }, "Queue")];
  const title = "Steer: read before the next step. Queue: read when the turn ends.";
  const mode = el("select", { "aria-label": "When it is read", title }, modes);
  const question = el("div");
  let shown = null;
  let asking = false;

  const ask = (wanted) => {
    asking = wanted && shown.waiting > 0;
    sync(question, asking ? [shown] : [], warning);
  };
  const sending = (chosen, runId) =>
    action(async () => {
      const { earlier } = await box.send("send", { sessionId, runId, mode: chosen ?? mode.value });
      ask(false);
      goToEnd();
      return ALREADY[earlier];
    });

  function warning({ waiting, runId }) {
    return el(
      "div.row.box.warning",
      { role: "group", "aria-label": "Calls are waiting" },
      el("p", `This session is paused for ${count(waiting, "call")}. Your message can wait behind them, or cancel them.`),
      el("button", { type: "button", onclick: sending() }, "Wait behind them"),
      el("button.danger", { type: "button", onclick: sending("cancel_calls", runId) }, "Cancel the calls"),
      el("button.quiet", { type: "button", onclick: () => ask(false) }, "Not now"),
    );
  }

  const send = sending();
  const onsubmit = (event) => {
    event.preventDefault();
    if (shown.waiting) ask(true);
    else send(event);
  };
  const node = el("form.composer", { onsubmit, hidden: "" }, question, el("div.row", box.node, mode, el("button.primary", "Send")));

  function update({ delegated, runId }, waiting) {
    shown = { runId, waiting };
    node.hidden = delegated; // Only its parent speaks to a sub-agent.
    ask(asking);
  }
  return { node, update };
}
