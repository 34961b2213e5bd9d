"""`HelixClient`: the verbs of `Helix`, for a program that has a server's URL and no database."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, Self

import httpx

from helix_dbos.agent import Agent
from helix_dbos.answers import UNSET, Answer
from helix_dbos.chunks import Chunk
from helix_dbos.client import following
from helix_dbos.client.transport import Transport, back_off, present
from helix_dbos.errors import (
    CommitOutcomeUnknownError,
    InvalidInputError,
    RemoteEntryOutcomeUnknownError,
    ResultTimeoutError,
    RunStartRejectedError,
    StateSizeExceededError,
)
from helix_dbos.files import FileInfo
from helix_dbos.limits import check_count, check_seconds
from helix_dbos.mail import SendMode, Sent, WaitingMessage
from helix_dbos.messages import File, Message, UserInput, part_to_json, user_parts
from helix_dbos.paging import Page, paged
from helix_dbos.results import AnswerResult, Run, RunResult, Snapshot
from helix_dbos.session.mail import Mail, check_withdrawal
from helix_dbos.values.json import Json, JsonObject, check_id, check_session_id, to_json_object, to_json_value
from helix_dbos.wire.bodies import (
    AnswerBody,
    FilePageBody,
    MailboxBody,
    MessagePageBody,
    SentBody,
    SessionStatus,
    SnapshotBody,
    StartedBody,
    StatusBody,
    WithdrawalBody,
)
from helix_dbos.wire.frames import Frame, chunks_of
from helix_dbos.wire.headers import IDEMPOTENCY_KEY, to_header


class HelixClient:
    """Starts, follows, answers and stops runs over HTTP. Use it as an async context manager, or `aclose` it.

    `start`, `resume`, `retry`, `withdraw` and answers to calls are sent only once. `send`, reads, streams and
    stops are tried again after a failure. A result's state and output are plain JSON.

    Args:
        url: Where `helix.asgi()` is mounted.
        headers: Sent with every request, such as `Authorization`.
        auth: An `httpx.Auth`, or a name and password.
        timeout: Seconds of silence after which a connection counts as lost. Keep it above the server's heartbeat.
        max_retries: How many times in a row a send, a read, a stream or a stop is tried again.
        http_client: An `httpx.AsyncClient` to send through. It is left open.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx.Auth | tuple[str, str] | None = None,
        timeout: float | None = 60.0,
        max_retries: int = 10,
        http_client: httpx.AsyncClient | None = None,
    ) -> None:
        check_seconds(timeout, "timeout")
        check_count(max_retries, "max_retries", minimum=0)
        self._transport = Transport(
            _base_url(url),
            headers=dict(headers or {}),
            auth=auth,
            timeout=timeout,
            max_retries=max_retries,
            http_client=http_client,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Runs go on."""
        await self._transport.aclose()

    async def start(
        self,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        session_id: str | None = None,
        state: object = None,
        metadata: Mapping[str, object] | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        """Begin a turn, creating the session if it is new. `state` and `metadata` are for a new one only."""
        may_exist = session_id is not None and state is None and metadata is None
        if session_id is None and idempotency_key is None:
            session_id = str(uuid.uuid4())  # Chosen here, so that a lost reply leaves a session to ask about.
        body = present(
            agentType=_agent_name(agent),
            message=_message_json(message),
            sessionId=None if session_id is None else check_session_id(session_id),
            state=None if state is None else to_json_object(state, "state"),
            metadata=None if metadata is None else to_json_object(metadata, "metadata"),
        )
        try:
            return await self._enter("/start", body, idempotency_key)
        except RunStartRejectedError:  # The session exists already, and nothing was written.
            if not may_exist:
                raise
        return await self._enter("/resume", body, idempotency_key)

    async def run(
        self,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        session_id: str | None = None,
        state: object = None,
        metadata: Mapping[str, object] | None = None,
        idempotency_key: str | None = None,
    ) -> RunResult:
        """`start`, and then wait for the result. A failed run is a result, not an exception."""
        run = await self.start(
            agent,
            message,
            session_id=session_id,
            state=state,
            metadata=metadata,
            idempotency_key=idempotency_key,
        )
        return await run.result()

    async def resume(
        self, session_id: str, message: UserInput | None = None, *, idempotency_key: str | None = None
    ) -> Run:
        """Continue a session from where it stopped. With a `message`, begin its next turn instead."""
        said = None if message is None else _message_json(message)
        return await self._enter(
            "/resume", present(sessionId=check_session_id(session_id), message=said), idempotency_key
        )

    async def retry(self, session_id: str, *, idempotency_key: str | None = None) -> Run:
        """Rewind a failed turn to its last good checkpoint, and go on from there."""
        return await self._enter("/retry", {"sessionId": check_session_id(session_id)}, idempotency_key)

    async def _enter(self, path: str, body: JsonObject, key: str | None) -> Run:
        headers = {} if key is None else {IDEMPOTENCY_KEY: to_header(check_id(key, "The idempotency key"))}
        started = await self._transport.post_once(path, body, StartedBody.model_validate, headers)
        return Run(started.session_id, started.run_id, self)

    async def send(
        self,
        agent: Agent[Any, Any] | str,
        message: UserInput,
        *,
        session_id: str,
        mode: SendMode = "steer",
        at: datetime | timedelta | None = None,
        key: str | None = None,
        unless_message: bool = False,
        metadata: Mapping[str, object] | None = None,
        idempotency_key: str | None = None,
    ) -> Sent:
        """Send a message to a session, whether it is new, idle or busy. Returns once the message is stored.

        Its author is the authenticated user. `metadata` is used only if this creates the session.
        """
        mail = Mail.to_send(
            message,
            mode=mode,
            at=at,
            key=key,
            unless_message=unless_message,
            metadata=metadata,
            idempotency_key=idempotency_key,
        )
        body = present(
            sessionId=check_session_id(session_id),
            agentType=_agent_name(agent),
            message=_message_json(message),
            mode=mail.mode,
            at=at.isoformat() if isinstance(at, datetime) else None,
            afterSeconds=max(at.total_seconds(), 0) if isinstance(at, timedelta) else None,
            key=mail.key,
            unlessMessage=mail.unless_message,
            metadata=mail.metadata,
        )
        request_key = mail.idempotency_key or str(uuid.uuid4())
        sent = await self._transport.post_with_key("/send", body, SentBody.model_validate, request_key)
        return Sent(sent.session_id, sent.message_id, self._result_of_message)

    async def _result_of_message(self, session_id: str, message_id: str, timeout: float | None) -> RunResult:
        check_seconds(timeout, "timeout", zero=True)
        query = {"sessionId": session_id, "messageId": message_id, "wait": timeout != 0}
        clock, run_id = asyncio.timeout(timeout or None), None
        try:
            async with clock:
                while run_id is None:
                    sent = await self._transport.retrying("/sent", SentBody.model_validate, query=query)
                    run_id = sent.run_id
                    if timeout == 0:
                        break
                if run_id is not None:
                    return await self.result(session_id, run_id=run_id, timeout=0 if timeout == 0 else None)
        except TimeoutError:
            if not clock.expired():
                raise
        if run_id is not None:
            raise _not_ended(session_id, timeout)
        raise ResultTimeoutError(
            f"The message is still in the mailbox of session '{session_id}' after {timeout} s. It waits on."
        )

    @paged
    async def mailbox(
        self, session_id: str, *, cursor: str | None = None, limit: int = 100
    ) -> Page[WaitingMessage]:
        """A page of the messages and timers that wait to join the history, in the order sent."""
        query = present(sessionId=check_session_id(session_id), cursor=cursor, limit=limit)
        return await self._transport.retrying(
            "/mailbox", lambda body: MailboxBody.model_validate(body).read(session_id), query=query
        )

    async def withdraw(
        self, session_id: str, *, message_id: str | None = None, key: str | None = None
    ) -> bool:
        """Take a message out of the mailbox, by its id or its key. Returns whether it was still waiting."""
        message_id, key = check_withdrawal(message_id, key)
        body = present(sessionId=check_session_id(session_id), messageId=message_id, key=key)
        # A repeat would say that nothing was waiting, or take a later message with the same key.
        return (await self._transport.post_once("/withdraw", body, WithdrawalBody.model_validate)).withdrawn

    async def submit_tool_result(
        self, session_id: str, tool_call_id: str, *, result: object = UNSET, error: str | None = None
    ) -> AnswerResult:
        """Answer a client tool's call with its result, or with an error for the model to read."""
        answer = Answer.outcome(result=result, error=error)
        return await self._answer(session_id, tool_call_id, {answer.kind: answer.value})

    async def approve(
        self,
        session_id: str,
        tool_call_id: str,
        *,
        by: str | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> AnswerResult:
        """Let a pending call run, with any `arguments` in place of the model's.

        The server records the authenticated user as its approver, so `by` is refused.
        """
        _refuse_by(by)
        edit = Answer.decision(True, arguments=arguments).arguments
        # An edit is sent without `approved`. Given both, a 0.1 server would ignore the edit and run the call.
        return await self._answer(
            session_id, tool_call_id, {"arguments": edit} if edit else {"approved": True}
        )

    async def deny(
        self, session_id: str, tool_call_id: str, *, reason: str | None = None, by: str | None = None
    ) -> AnswerResult:
        """Refuse a pending call. The model is told, with the reason. `by` is as in `approve`."""
        _refuse_by(by)
        answer = present(approved=False, reason=to_json_value(reason, "reason"))
        return await self._answer(session_id, tool_call_id, answer)

    async def _answer(self, session_id: str, tool_call_id: str, answer: JsonObject) -> AnswerResult:
        call = {
            "sessionId": check_session_id(session_id),
            "toolCallId": check_id(tool_call_id, "The tool call id"),
        }
        try:
            told = await self._transport.post_once(
                "/submit-tool-result", call | answer, AnswerBody.model_validate
            )
        except StateSizeExceededError as error:
            error.tool_call_id = call["toolCallId"]
            raise
        except RemoteEntryOutcomeUnknownError as error:
            if isinstance(error.__cause__, CommitOutcomeUnknownError):
                raise error.__cause__ from None  # It says the same, and is what `Helix` would raise.
            raise
        return AnswerResult(told.status, told.run_id)

    async def interrupt(self, session_id: str) -> None:
        """Stop the session's run and its children, keeping the text so far. It can be resumed."""
        await self._transport.retrying("/interrupt", dict, body={"sessionId": check_session_id(session_id)})

    async def abort(self, session_id: str, reason: str | None = None) -> None:
        """Like `interrupt`, but the run fails with `framework_cancelled`."""
        body = present(sessionId=check_session_id(session_id), reason=to_json_value(reason, "reason"))
        await self._transport.retrying("/abort", dict, body=body)

    async def status(self, session_id: str, *, run_id: str | None = None) -> SessionStatus:
        """How a run stands now, by default the current one."""
        query = present(sessionId=check_session_id(session_id), runId=run_id, full=True)
        return await self._transport.retrying(
            "/status", lambda body: StatusBody.model_validate(body).read(), query=query
        )

    async def result(
        self, session_id: str, *, run_id: str | None = None, timeout: float | None = None
    ) -> RunResult:
        """Wait until a run, by default the current one, completes, fails, pauses or is interrupted."""
        check_seconds(timeout, "timeout", zero=True)
        clock = asyncio.timeout(timeout or None)
        try:
            async with clock:
                status = await self.status(session_id, run_id=run_id)
                if status.result is not None:
                    return status.result
                if timeout != 0:
                    return await self._wait(session_id, status.run_id)
        except TimeoutError:
            if not clock.expired():
                raise
        raise _not_ended(session_id, timeout)

    async def _wait(self, session_id: str, run_id: str) -> RunResult:
        rounds = 0
        while True:
            async with aclosing(self.frames(session_id, run_id=run_id)) as frames:
                async for _ in frames:
                    pass
            if (result := (await self.status(session_id, run_id=run_id)).result) is not None:
                return result
            await back_off(rounds)  # The stream was truncated, so only the status can tell.
            rounds += 1

    def stream(
        self,
        session_id: str,
        *,
        from_sequence: int | None = None,
        run_id: str | None = None,
        follow: bool = False,
    ) -> AsyncIterator[Chunk]:
        """Yield the chunks after `from_sequence`, or from the start of the current run, until that run ends.

        With `follow=True` the stream does not end. It yields a `RunEnded`, and goes on with each later run.
        """
        return chunks_of(self.frames(session_id, from_sequence=from_sequence, run_id=run_id, follow=follow))

    def frames(
        self,
        session_id: str,
        *,
        from_sequence: int | None = None,
        run_id: str | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[Frame, None]:
        """Like `stream`, but yields the wire's frames, including the one that ends the stream."""
        return following.follow(
            self._transport, check_session_id(session_id), from_sequence, run_id, later_runs=follow
        )

    async def snapshot(self, session_id: str) -> Snapshot:
        """A session's status, history, state and pending calls, from one consistent read."""
        query = {"sessionId": check_session_id(session_id), "full": True}
        return await self._transport.retrying(
            "/snapshot", lambda body: SnapshotBody.model_validate(body).read(), query=query
        )

    @paged
    async def messages(
        self, session_id: str, *, cursor: str | None = None, limit: int = 100
    ) -> Page[Message]:
        """A page of the history, oldest first."""
        query = present(sessionId=check_session_id(session_id), cursor=cursor, limit=limit)
        return await self._transport.retrying(
            "/messages", lambda body: MessagePageBody.model_validate(body).read(), query=query
        )

    @paged
    async def files(self, session_id: str, *, cursor: str | None = None, limit: int = 100) -> Page[FileInfo]:
        """A page of the files that a session's tools wrote with `ctx.files.put`, in the order of their last writes."""
        query = present(sessionId=check_session_id(session_id), cursor=cursor, limit=limit)
        return await self._transport.retrying(
            "/files", lambda body: FilePageBody.model_validate(body).read(), query=query
        )

    async def file(self, session_id: str, name: str) -> File:
        """One of the files that `files` lists, with its bytes."""
        name = check_id(name, "A file's name")
        media_type, data = await self._transport.download(
            "/file", {"sessionId": check_session_id(session_id), "name": name}
        )
        return File(media_type=media_type, data=data, filename=name)


def _agent_name(agent: Agent[Any, Any] | str) -> str:
    return check_id(agent.name if isinstance(agent, Agent) else agent, "The agent's name")


def _message_json(message: UserInput) -> Json:
    parts = [part_to_json(part) for part in user_parts(message)]
    return parts[0]["text"] if isinstance(message, str) else parts


def _not_ended(session_id: str, timeout: float | None) -> ResultTimeoutError:
    return ResultTimeoutError(
        f"The run of session '{session_id}' has not ended after {timeout} s. It goes on."
    )


def _refuse_by(by: str | None) -> None:
    """Ignoring `by` would silently record the decision under another name than the caller meant."""
    if by is not None:
        raise InvalidInputError(
            "Over HTTP a decision is the authenticated user's. Leave out by=, and send that user's credentials."
        )


def _base_url(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except (httpx.InvalidURL, TypeError, UnicodeError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.fragment:
        raise InvalidInputError(
            "url must be an http or https URL with no query, such as https://host/agents."
        )
    return str(parsed)
