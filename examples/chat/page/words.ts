// What the customer is told. The server's own error texts are for developers, and are never shown.
const WORDS: Record<string, string> = {
  unreachable: "The service cannot be reached, so this chat may be out of date. Trying again…",
  transport_error: "The service has lost its database, so this chat may be out of date. Trying again…",
  auth_required: "You have been signed out.",
  not_found: "This chat does not exist, or is not yours.",
  validation_error: "It could not be sent as it is.",
  state_size_exceeded: "That is too large.",
  state_already_running: "A reply is still being written.",
  state_stale: "The chat has moved on since then.",
  state_run_start_rejected: "The chat has moved on since then.",
  already_answered: "It had already been answered or closed.",
  no_longer_waiting: "That message was no longer waiting.",
  provider_rate_limited: "The model is busy.",
  provider_unavailable: "The model cannot be reached.",
  provider_context_exceeded: "This chat has grown too long for the model.",
  provider_output_exceeded: "The model ran out of room before it answered.",
  provider_rejected: "The model refused the request.",
};

export const wordsFor = (code = "") => WORDS[code] ?? "Something went wrong.";
