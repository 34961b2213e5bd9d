"""Bringing mail into a run's history between its steps. With an empty mailbox it makes no statement."""

from functools import partial

from helix_dbos.limits import Usage
from helix_dbos.runtime.run.scope import Scope
from helix_dbos.runtime.tasks import through_outages
from helix_dbos.session.planners.mail import steer_commit
from helix_dbos.store.mail import due_mail
from helix_dbos.store.sending import MailboxChangedError


def plug_in(scope: Scope) -> None:
    scope.stages.before_request.append(partial(_read_mail, scope))


async def _read_mail(scope: Scope, forced: bool) -> None:
    """Mail that comes while this is under way is left for the next step, so that no flood keeps the model waiting."""
    session = scope.session
    if session.mail_due and (forced or scope.overrun(Usage(requests=1))):
        return  # The model could not act on it in this run, so it starts the next turn.
    while session.mail_due:
        if not (mail := await through_outages(partial(due_mail, scope.db, session.key, steering=True))):
            return
        try:
            await scope.journal.commit(commit := steer_commit(session, mail))
        except MailboxChangedError:
            continue
        await scope.after_commit(commit)
        return
