import { convertFileListToFileUIParts, type FileUIPart } from "ai";
import { type KeyboardEvent, type ReactNode, type Ref, useImperativeHandle, useRef, useState } from "react";
import type { Draft } from "./api";

export type ComposerHandle = { putBack: (files: FileUIPart[]) => void };

type Props = {
  ref?: Ref<ComposerHandle>;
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

export function Composer(props: Props) {
  const { ref, label, verb, text, initialFiles = [], maxBytes, hidden, onText, onSend, children } = props;
  const [files, setFiles] = useState(initialFiles);
  const [warning, setWarning] = useState("");
  const picker = useRef<HTMLInputElement>(null);
  const ready = text.trim() !== "" || files.length > 0;
  // Files travel in base64, which is a third larger. The rest of the request gets 100 KB.
  const maxFileBytes = (maxBytes - 100_000) * 0.75;

  useImperativeHandle(ref, () => ({
    putBack(returned) {
      // The page lacks the bytes of a file that overfilled its storage, or that an edit only linked to.
      const lost = returned.filter((file) => !file.url?.startsWith("data:"));
      setFiles((earlier) => [...earlier, ...returned.filter((file) => !lost.includes(file))]);
      if (lost.length) setWarning(`Please attach again: ${lost.map((file) => file.filename).join(", ")}.`);
    },
  }));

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
        {children}
        <button className="quiet" onClick={() => picker.current?.click()}>
          Attach
        </button>
        <button className="primary" disabled={!ready} onClick={send}>
          {verb}
        </button>
      </div>
    </>
  );
}
