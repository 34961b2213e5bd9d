// What a model or a tool wrote. None of it may run a script, or make the browser ask another site for anything.
import type { FileUIPart } from "ai";
import { memo } from "react";
import ReactMarkdown, { type Components } from "react-markdown";
import remarkGfm from "remark-gfm";
import { API } from "./api";

const COMPONENTS: Components = {
  // An image's address could carry the conversation away, so only its description is shown.
  img: ({ alt }) => <em>{alt}</em>,
  a: ({ href, children }) =>
    href ? (
      <a href={href} target="_blank" rel="noreferrer">
        {children}
      </a>
    ) : (
      children
    ),
};

/** The library shows raw HTML as text, and drops links that would run a script. */
export const Markdown = memo(({ text }: { text: string }) => (
  <div className="markdown">
    <ReactMarkdown remarkPlugins={[remarkGfm]} components={COMPONENTS}>
      {text}
    </ReactMarkdown>
  </div>
));

export function Attachment({ file }: { file: FileUIPart }) {
  const name = file.filename ?? file.mediaType;
  const ours = file.url.startsWith(`${API}/`);
  return (
    <a className="file" href={file.url} download={file.filename ?? ""} rel="noreferrer">
      {ours && file.mediaType.startsWith("image/") && <img src={file.url} alt="" />}
      {name}
    </a>
  );
}
