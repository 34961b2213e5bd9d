"""`ctx.send` and `ctx.withdraw`. What they do is stored with the tool's result, or not at all."""

from typing import Any

from helix_dbos.errors import InvalidInputError
from helix_dbos.messages import UserInput
from helix_dbos.runtime.calls.open_call import OpenCall
from helix_dbos.session.effects.base import LooseEffect
from helix_dbos.session.effects.mail import PostMail, WithdrawMail
from helix_dbos.session.mail import Mail, check_withdrawal


class OwnMail:
    def __init__(self, call: OpenCall) -> None:
        self.effects: list[LooseEffect] = []
        self.open = True
        self._call = call

    def send(self, message: UserInput, **options: Any) -> str:
        # The id is the same each time that the call runs, so a second run posts nothing new.
        mail = Mail.to_send(message, **options).named(self._call.secret(f"mail {len(self.effects)}"))
        self._add(PostMail(mail, "tool", self._call.call.tool_call_id))
        return mail.message.id

    def withdraw(self, message_id: str | None, key: str | None) -> None:
        self._add(WithdrawMail(*check_withdrawal(message_id, key)))

    def _add(self, effect: LooseEffect) -> None:
        scope = self._call.scope
        if not self.open:
            raise InvalidInputError(
                "The tool has returned, so this could no longer be stored with its result."
            )
        if scope.session.delegated:
            raise InvalidInputError(
                "A sub-agent has no mailbox, since only its parent drives it. Give this tool to the root agent."
            )
        # Encode it now, so that a message which is too large raises inside the tool.
        effect.arguments(scope.session.id, scope.settings.limits)
        self.effects.append(effect)
