"""A session's stream as its writer sees it: a constructor for each kind of chunk, and their numbering."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from helix_dbos.limits import Usage
from helix_dbos.messages import LARGE_RESULT, SYNTHETIC, Message, ToolCall, is_from_client
from helix_dbos.results import finish_reason_of
from helix_dbos.session.model import Progress, Question, Session
from helix_dbos.values.json import Json, JsonObject, dumps
from helix_dbos.values.patches import Patch

REQUESTS = {"approval": "tool_approval_request", "client": "client_tool_request", "signal": "signal_request"}
"""The type of the chunk that announces each kind of question."""
_DELTAS = ("text_delta", "thinking")
_COUNTED = ("reply_committed", "rewound", "subagent_end", "compacted")


@dataclass(slots=True)  # Not frozen: there is one for each token, and that would double its cost.
class NewChunk:
    """A chunk that has no sequence yet. A session's own chunks are stored without `agentId` and `agentType`."""

    body: JsonObject
    cursor: tuple[str, int] | None = None
    """The key in `Progress.cursors` that storing this chunk moves, and its new value."""

    @property
    def usage(self) -> Usage | None:
        """The usage that it adds to its run, if any."""
        body = self.body
        return Usage.from_json(body["usage"]) if body["type"] in _COUNTED and "usage" in body else None


def _chunk(kind: str, step: int, **fields: Json) -> NewChunk:
    return NewChunk({"type": kind, "step": step, "timestamp": time.time_ns() // 1_000_000, **fields})


def delta(step: int, text: str, *, reasoning: bool = False) -> NewChunk:
    return _chunk("thinking" if reasoning else "text_delta", step, delta=text)


def reply_committed(step: int, reply: Message) -> NewChunk:
    return _chunk("reply_committed", step, **reply_fields(reply), usage=reply.metadata["usage"])


def reply_fields(reply: Message) -> JsonObject:
    """What a `reply_committed` chunk says of any stored reply."""
    reason = finish_reason_of(reply)
    return {"messageId": reply.id, **({} if reason == "stop" else {"finishReason": reason})}


def reply_interrupted(step: int, reply: Message) -> NewChunk:
    """The text that had arrived before an interrupt is stored as a reply."""
    return _chunk("reply_committed", step, messageId=reply.id, usage={}, interrupted=True)


def tool_start(step: int, call: ToolCall) -> NewChunk:
    return _chunk(
        "tool_start", step, toolCallId=call.tool_call_id, toolName=call.tool_name, arguments=call.arguments
    )


def tool_end(step: int, message: Message) -> NewChunk:
    """The chunk that says what a tool message says."""
    part = message.tool_result
    told = {"error": part.result["error"]} if part.failed else {"result": part.result}
    if SYNTHETIC in message.metadata:
        told["reason"] = message.metadata[SYNTHETIC]["kind"]
    if LARGE_RESULT in message.metadata:
        told["truncated"] = True
    if part.failed and is_from_client(message):
        told["fromClient"] = True
    named = {"toolCallId": part.tool_call_id, "toolName": part.tool_name}
    return _chunk("tool_end", step, **named, success=not part.failed, **told)


def question_asked(step: int, question: Question) -> NewChunk:
    kind = REQUESTS[question.kind]
    named = {"toolCallId": question.call_id, "toolName": question.tool_name}
    lifted = {"parentToolCallId": question.via[0]} if question.via else {}
    editable = {"editable": question.editable} if question.editable else {}
    return _chunk(kind, step, **named, arguments=question.arguments, **editable, **lifted)


def state_patches(step: int, changes: Patch) -> list[NewChunk]:
    """One chunk for these changes, or none if there are none."""
    return [_chunk("state_patch", step, patches=changes)] if changes else []


def custom(step: int, call_id: str, name: str, data: Json) -> NewChunk:
    return _chunk("custom", step, name=name, data=data, toolCallId=call_id)


def message_added(step: int, message: Message) -> NewChunk:
    told = {"messageId": message.id, "role": message.role, "text": message.text}
    return _chunk("message_added", step, **told, **({"author": message.author} if message.author else {}))


def compacted(step: int, summarised: int, cleared: int, usage: Usage) -> NewChunk:
    return _chunk("compacted", step, summarised=summarised, cleared=cleared, usage=usage.to_json())


def step_committed(step: int) -> NewChunk:
    return _chunk("step_committed", step)


def reply_rewound(session: Session, billed: Usage | None = None) -> NewChunk:
    """Takes back the deltas of the session's next reply, which will not be stored, and counts what it cost."""
    step = session.progress.step + 1
    return _chunk("rewound", step, atStep=step, **({"usage": billed.to_json()} if billed else {}))


def child_reply_rewound(step: int, call_id: str, agent_id: str, agent_type: str) -> NewChunk:
    """Takes back the deltas of a reply that a child, or one beneath it, left unfinished."""
    return _chunk(
        "rewound", step, atStep=step, parentToolCallId=call_id, agentId=agent_id, agentType=agent_type
    )


def history_rewound(step: int, sequence: int) -> NewChunk:
    """Takes back everything after a checkpoint."""
    return _chunk("rewound", step, atStep=step, atSequence=sequence)


@dataclass(frozen=True, slots=True)
class Child:
    """A child session, as the chunks about it name it."""

    session_id: str
    agent: str
    companion: str | None = None

    def fields(self, call: ToolCall | None) -> JsonObject:
        named = {"subSessionId": self.session_id, "subAgentType": self.agent}
        own = {"companion": self.companion} if self.companion else {"toolName": call and call.tool_name}
        return {"toolCallId": call.tool_call_id if call else "", **own, **named}


def subagent_start(step: int, call: ToolCall, child: Child) -> NewChunk:
    return _chunk("subagent_start", step, **child.fields(call))


def subagent_end(step: int, call: ToolCall, child: Child, *, success: bool) -> NewChunk:
    return _chunk("subagent_end", step, **child.fields(call), success=success)


def companion_end(step: int, child: Child, usage: Usage, *, success: bool) -> NewChunk:
    """A companion's turn belongs to no call. Its chunks are not copied, so this one carries its usage."""
    return _chunk("subagent_end", step, **child.fields(None), success=success, usage=usage.to_json())


@dataclass(slots=True)
class Batch:
    """Numbered chunks, each as a line of JSON, and the progress once they are stored."""

    first: int
    lines: Sequence[str]
    progress: Progress

    @property
    def last(self) -> int:
        return self.first + len(self.lines) - 1

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def apply(self, session: Session) -> None:
        session.head, session.progress = self.last, self.progress


def number(session: Session, chunks: Sequence[NewChunk]) -> Batch:
    """Give chunks the sequences after the session's head. The same chunks always get the same numbers."""
    progress = session.progress
    if session.replying and all(map(_is_own_delta, chunks)):  # More of a reply moves no counter.
        return Batch(session.head + 1, [dumps(chunk.body).decode() for chunk in chunks], progress)
    usage, unfinished, cursors = progress.usage, dict(progress.unfinished), dict(progress.cursors)
    lines = []
    for before, chunk in enumerate(chunks, session.head):
        body = chunk.body
        agent = body.get("agentId", session.id)
        if body["type"] in _DELTAS:
            unfinished.setdefault(agent, before)
        elif body["type"] == "rewound":
            body = {"atSequence": unfinished.pop(agent, before), **body}
        elif body["type"] == "reply_committed":
            unfinished.pop(agent, None)
        if used := chunk.usage:
            usage += used
        if chunk.cursor:
            cursors[chunk.cursor[0]] = chunk.cursor[1]
        lines.append(dumps(body).decode())
    if (usage, unfinished, cursors) != (progress.usage, progress.unfinished, progress.cursors):
        progress = replace(progress, usage=usage, unfinished=unfinished, cursors=cursors)
    return Batch(session.head + 1, lines, progress)


def _is_own_delta(chunk: NewChunk) -> bool:
    return chunk.cursor is None and chunk.body["type"] in _DELTAS
