"""The commits by which mail joins a history, and the hidden messages that keep it valid for providers."""

from collections.abc import Sequence

from helix_dbos.messages import APPENDED, HIDDEN, Message, Text
from helix_dbos.session import stream
from helix_dbos.session.commits import Commit, append_messages
from helix_dbos.session.effects.mail import ReadMail
from helix_dbos.session.mail import Mail
from helix_dbos.session.model import Session
from helix_dbos.session.stream import NewChunk


def messages_of(session: Session, mail: Sequence[Mail]) -> list[Message]:
    """The mail's messages. No provider takes a history that begins with a reply, so a hidden message may come first."""
    messages = [one.message for one in mail]
    if messages and not session.history.end and messages[0].role == "assistant":
        return [_hidden("The conversation begins."), *messages]
    return messages


def ready_for_request(latest: Message) -> list[Message]:
    """What must follow the latest message, since no provider takes a request that ends on a reply."""
    if latest.role == "assistant" and latest.metadata.get(APPENDED):
        return [_hidden("The reply above was added to the conversation on your side. Go on from there.")]
    return []


def announcements(session: Session, mail: Sequence[Mail]) -> list[NewChunk]:
    return [stream.message_added(session.progress.step, one.message) for one in mail]


def steer_commit(session: Session, mail: Sequence[Mail]) -> Commit:
    """Add mail between two steps of a run."""
    messages = messages_of(session, mail)
    messages += ready_for_request(messages[-1])
    return append_messages("mail", messages, ReadMail(mail), chunks=announcements(session, mail))


def append_commit(session: Session, mail: Sequence[Mail]) -> Commit:
    """Add mail to a session that has no run. It has no readers either, so there is no chunk."""
    return append_messages("append", messages_of(session, mail), ReadMail(mail))


def _hidden(text: str) -> Message:
    return Message("user", (Text(text),), {HIDDEN: True})
