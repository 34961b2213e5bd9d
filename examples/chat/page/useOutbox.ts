import { useEffect } from "react";
import { type Action, deliver, Refusal } from "./api";
import { repeat } from "./repeat";
import { useStored } from "./useStored";

/** `givenUp` ends the tries, but cannot call back one that has been made. */
type Progress = {
  state: "sending" | "undelivered" | "delivered" | "refused";
  tries: number;
  code?: string;
  givenUp?: boolean;
};

/** Delivers actions in order, trying until the server answers. Each stays here until the view shows its outcome. */
export function useOutbox(refresh: () => Promise<void>) {
  const [outbox, setOutbox] = useStored<(Action & Progress)[]>("outbox", []);
  const act = (action: Action) => setOutbox((all) => [...all, { ...action, state: "sending", tries: 0 }]);
  const drop = (id: string) => setOutbox((all) => all.filter((one) => one.id !== id));
  // One that may have arrived stays, to say so.
  const giveUp = (id: string) =>
    setOutbox((all) =>
      all.flatMap((one) => {
        if (one.id !== id) return [one];
        return one.tries > (one.state === "refused" ? 1 : 0) ? [{ ...one, givenUp: true }] : [];
      }),
    );
  const next = outbox.find((one) => one.state !== "refused" && !one.givenUp);

  useEffect(() => {
    if (!next) return;
    if (next.state === "delivered") return repeat(() => refresh().then(() => drop(next.id)));
    const mark = (progress: Partial<Progress>) =>
      setOutbox((all) => all.map((one) => (one.id === next.id ? { ...one, ...progress } : one)));
    let tries = next.tries;
    return repeat(async () => {
      mark({ tries: ++tries });
      try {
        await deliver(next);
        mark({ state: "delivered" });
      } catch (error) {
        mark(error instanceof Refusal ? { state: "refused", code: error.message } : { state: "undelivered" });
      }
    });
  }, [next?.id, next?.state === "delivered"]);

  return { outbox, act, drop, giveUp, acting: next !== undefined };
}
