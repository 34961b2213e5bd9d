import type { Failure } from "./api";

const TITLES: Record<string, string> = {
  network: "The server cannot be reached.",
  auth_required: "You have been signed out.",
  not_found: "This chat does not exist, or is not yours.",
  validation_error: "That could not be sent.",
  state_size_exceeded: "That is too large to keep.",
  state_already_running: "A reply is being written in another tab.",
  state_stale: "This chat has changed in another tab.",
  provider_rate_limited: "The model is busy.",
  provider_unavailable: "The model cannot be reached.",
  provider_context_exceeded: "This chat has grown too long for the model.",
  provider_output_exceeded: "The model ran out of room before it answered.",
  provider_rejected: "The model refused the request.",
};
const CURED_BY_RELOADING = ["auth_required", "state_already_running", "state_stale"];

export function Problem({ failure, onRetry }: { failure: Failure; onRetry: () => void }) {
  const reload = CURED_BY_RELOADING.includes(failure.code);
  return (
    <div className="problem" role="alert">
      <div>
        <strong>{TITLES[failure.code] ?? "Something went wrong."}</strong> <code>{failure.code}</code>
        <p>{failure.error}</p>
      </div>
      <button onClick={() => (reload ? location.reload() : onRetry())}>{reload ? "Reload" : "Try again"}</button>
    </div>
  );
}
