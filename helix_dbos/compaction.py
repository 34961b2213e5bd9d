"""How an agent keeps a long session within its model's window."""

from dataclasses import dataclass

from helix_dbos.errors import InvalidInputError
from helix_dbos.limits import check_count
from helix_dbos.model_spec import ModelSpec, check_model

READ_RESULT = "read_result"
"""The tool with which a model reads a result that it was not sent whole."""

_MIN_TOKENS = {"at_tokens": 200, "keep_tokens": 0, "max_result_tokens": 100}


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """The options of `Agent(compaction=)`. A size that you leave out is derived from the model's window.

    Args:
        at_tokens: Compact before a request that would be larger than this.
        keep_tokens: About this much of the newest history stays as it is.
        max_result_tokens: A larger tool result is cut short, and the model gets a tool to read the rest.
        model: The model that writes the summaries. By default it is the agent's own.
        instructions: What that model is told to put in a summary, in place of the default text.
    """

    at_tokens: int | None = None
    keep_tokens: int | None = None
    max_result_tokens: int | None = None
    model: ModelSpec | None = None
    instructions: str | None = None

    def __post_init__(self) -> None:
        for name, least in _MIN_TOKENS.items():
            if (tokens := getattr(self, name)) is not None:
                check_count(tokens, f"Compaction.{name}", minimum=least)
        for name in ("keep_tokens", "max_result_tokens"):
            if self.at_tokens and (getattr(self, name) or 0) >= self.at_tokens:
                raise InvalidInputError(f"Compaction.{name} must be less than at_tokens.")
        if self.model is not None:
            check_model(self.model)
        if self.instructions is not None and not (
            isinstance(self.instructions, str) and self.instructions.strip()
        ):
            raise InvalidInputError("Compaction.instructions must be text that is not blank.")
