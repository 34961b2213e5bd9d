import { useLayoutEffect, useState } from "react";
import { chatId } from "./api";

const withoutFiles = (key: string, value: unknown) => (key === "url" ? undefined : value);

/** State that survives a reload of this tab. */
export function useStored<T>(name: string, initial: T) {
  const key = `${chatId} ${name}`;
  const [value, setValue] = useState<T>(() => JSON.parse(sessionStorage.getItem(key) ?? "null") ?? initial);
  useLayoutEffect(() => {
    try {
      sessionStorage.setItem(key, JSON.stringify(value));
    } catch {
      // Attachments can overfill the storage. After a reload the server refuses such a message, and its text is kept.
      sessionStorage.setItem(key, JSON.stringify(value, withoutFiles));
    }
  }, [key, value]);
  return [value, setValue] as const;
}
