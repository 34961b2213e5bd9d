// The fields in which an approver changes a call's editable arguments.

import { parse } from "./api.js";
import { el } from "./dom.js";

/** Text is edited as it is, and anything else as JSON. `typed` has what was typed earlier, by argument. */
export function editor(call, typed) {
  const fields = call.editable.map((name) => {
    const proposed = call.arguments[name];
    const isText = typeof proposed === "string";
    const box = el("textarea", { rows: 1, spellcheck: "false" });
    box.value = isText ? proposed : (JSON.stringify(proposed) ?? "");
    const untouched = box.value; // Read back, since a text area changes line endings.
    box.value = typed[name] ?? untouched;
    return { name, isText, box, untouched };
  });
  const changed = () => fields.filter(({ box, untouched }) => box.value !== untouched);
  return {
    node: el("div.editor", fields.map(({ name, isText, box }) => el("label", isText ? name : `${name} (JSON)`, box))),
    typed: () => Object.fromEntries(changed().map(({ name, box }) => [name, box.value])),
    changes: () => Object.fromEntries(changed().map((field) => [field.name, read(field)])),
  };
}

function read({ name, isText, box }) {
  try {
    return isText ? box.value : parse(box.value);
  } catch {
    throw new Error(`Nothing was approved: ${name} must be JSON, such as 50, true or "text".`);
  }
}
