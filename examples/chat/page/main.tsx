import { createRoot } from "react-dom/client";
import { type About, chatId } from "./api";
import { Conversation } from "./Conversation";
import { repeat } from "./repeat";
import { wordsFor } from "./words";

history.replaceState(null, "", `?chat=${encodeURIComponent(chatId)}`);

// The first click of a double click may put another button under the pointer, so the second does nothing.
document.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });

const root = createRoot(document.getElementById("root")!);
const end = repeat(async () => {
  const response = await fetch("/about").catch(() => undefined);
  if (!response?.ok) return root.render(<p className="problem">{wordsFor("unreachable")}</p>);
  const about: About = await response.json();
  end();
  root.render(
    <>
      <header>
        <h1>Support</h1>
        <span className="badge">{about.model ?? "Scripted model: set HELIX_MODEL for a real one"}</span>
        <a className="button" href="/">
          New chat
        </a>
      </header>
      <Conversation about={about} />
    </>,
  );
});
