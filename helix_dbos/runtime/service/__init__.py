"""The verbs, free of any transport. `Helix`, `blocking()`, the routes and the command line all call these."""

from dataclasses import dataclass

from helix_dbos.runtime.service.answers import Answers
from helix_dbos.runtime.service.entries import Entries
from helix_dbos.runtime.service.erasure import Erasure
from helix_dbos.runtime.service.exports import Exports
from helix_dbos.runtime.service.files import StoredFiles
from helix_dbos.runtime.service.inspection import Inspection
from helix_dbos.runtime.service.lists import Lists
from helix_dbos.runtime.service.mail import Mailboxes
from helix_dbos.runtime.service.reads import Reads
from helix_dbos.runtime.service.retries import Retries
from helix_dbos.runtime.service.schedules import Schedules
from helix_dbos.runtime.service.sessions import Sessions
from helix_dbos.runtime.service.signals import Signals
from helix_dbos.runtime.service.spending import Spending
from helix_dbos.runtime.service.stops import Stops


@dataclass(frozen=True, kw_only=True)
class Service:
    """The verbs, grouped by subject. Each checks its own arguments, so its callers need not."""

    entries: Entries
    answers: Answers
    mail: Mailboxes
    signals: Signals
    stops: Stops
    sessions: Sessions
    reads: Reads
    lists: Lists
    inspection: Inspection
    files: StoredFiles
    schedules: Schedules
    spending: Spending
    retries: Retries
    exports: Exports
    erasure: Erasure
