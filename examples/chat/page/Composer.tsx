import { convertFileListToFileUIParts, type FileUIPart } from "ai";
import { type KeyboardEvent, type ReactNode, useRef, useState } from "react";
import type { Draft } from "./api";

type Props = {
  label: string;
  verb: string;
  text: string;
  initialFiles?: FileUIPart[];
  maxBytes: number;
  hidden?: boolean;
  onText: (text: string) => void;
  onSend: (draft: Draft) => void;
  children?: ReactNode;
};

export function Composer({ label, verb, text, initialFiles = [], maxBytes, hidden, onText, onSend, children }: Props) {
  const [files, setFiles] = useState(initialFiles);
  const [warning, setWarning] = useState("");
  const picker = useRef<HTMLInputElement>(null);
  const ready = text.trim() !== "" || files.length > 0;
  // Files travel in base64, which is a third larger. The rest of the request gets 100 KB.
  const maxFileBytes = (maxBytes - 100_000) * 0.75;

  function send() {
    if (!ready) return;
    onSend({ text, files });
    setFiles([]);
    setWarning("");
  }

  function sendOnEnter(event: KeyboardEvent) {
    if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
    event.preventDefault();
    send();
  }

  async function attach(input: HTMLInputElement) {
    const picked = [...input.files!];
    const sizes = [...files.map((file) => file.url.length * 0.75), ...picked.map((file) => file.size)];
    if (sizes.reduce((sum, size) => sum + size, 0) > maxFileBytes) {
      const names = picked.map((file) => file.name).join(", ");
      setWarning(`Not attached: ${names}. A message can carry ${Math.floor(maxFileBytes / 1e5) / 10} MB of files.`);
    } else {
      const read = await convertFileListToFileUIParts(input.files!);
      setFiles((earlier) => [...earlier, ...read]);
      setWarning("");
    }
    input.value = "";
  }

  if (hidden) return null; // It stays mounted, and so keeps its files.
  return (
    <>
      {warning && (
        <p className="problem" role="alert">
          {warning}
        </p>
      )}
      <div className="actions">
        {files.map((file, at) => (
          <button key={at} aria-label={`Remove ${file.filename}`} onClick={() => setFiles(files.toSpliced(at, 1))}>
            × {file.filename}
          </button>
        ))}
      </div>
      <div className="composer">
        <textarea
          aria-label={label}
          placeholder={label}
          rows={1}
          autoFocus
          value={text}
          onChange={(event) => onText(event.target.value)}
          onKeyDown={sendOnEnter}
        />
        <input ref={picker} type="file" multiple hidden onChange={(event) => attach(event.target)} />
        <button className="quiet" onClick={() => picker.current?.click()}>
          Attach
        </button>
        {children}
        <button className="primary" disabled={!ready} onClick={send}>
          {verb}
        </button>
      </div>
    </>
  );
}
