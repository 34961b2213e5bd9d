// What an operator has typed and not sent. It outlasts a reload or a new sign-in, in this tab and for them alone.

let operator = "";
const inMemory = new Map(); // For a browser that refuses storage.

export const keepDraftsFor = (name) => (operator = name);

export function recall(key) {
  try {
    return inMemory.get(key) ?? JSON.parse(sessionStorage.getItem(key));
  } catch {
    return null;
  }
}

export function remember(key, value) {
  try {
    inMemory.delete(key);
    if (value === null) sessionStorage.removeItem(key);
    else sessionStorage.setItem(key, JSON.stringify(value));
  } catch {
    inMemory.set(key, value);
  }
}

export function draft(...names) {
  const key = JSON.stringify(["helix", location.pathname, operator, ...names]);
  return { read: () => recall(key), write: (value) => remember(key, value) };
}
