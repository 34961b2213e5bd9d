import { useCallback, useEffect, useRef, useState } from "react";
import { readView, Refusal, type View } from "./api";
import { repeat } from "./repeat";

/** While a message exists, those before it cannot change. So the earlier pages that lead up to it are kept. */
function joined(held: View | undefined, latest: View): View {
  const at = held?.messages.findIndex((message) => message.id === latest.messages[0]?.id) ?? -1;
  if (!held || at < 0) return latest;
  return { ...latest, earlier: held.earlier, messages: [...held.messages.slice(0, at), ...latest.messages] };
}

/** The chat as the server has it. `problem` is set while that cannot be confirmed. */
export function useView(visible: boolean) {
  const [view, setView] = useState<View>();
  const [problem, setProblem] = useState<string>();
  const revision = useRef("");
  const reading = useRef<Promise<unknown>>(Promise.resolve());

  // Reads take turns, so that an old answer never replaces a newer one.
  const inTurn = useCallback((read: () => Promise<void>) => {
    const done = reading.current.then(read);
    reading.current = done.then(
      () => setProblem(undefined),
      (error) => setProblem(error instanceof Refusal || error.message === "transport_error" ? error.message : "unreachable"),
    );
    return done;
  }, []);

  const refresh = useCallback(
    () =>
      inTurn(async () => {
        const latest = await readView({ unless: revision.current });
        if (!latest) return;
        revision.current = latest.revision;
        setView((held) => joined(held, latest));
      }),
    [inTurn],
  );

  const showEarlier = (before: string) =>
    inTurn(async () => {
      const page = (await readView({ before }))!;
      setView((held) =>
        held?.earlier === before
          ? { ...held, earlier: page.earlier, messages: [...page.messages, ...held.messages] }
          : held,
      );
    });

  useEffect(() => (visible ? repeat(refresh) : undefined), [visible, refresh]);
  return { view, problem, refresh, showEarlier };
}
