"""What only the inspector reads."""

from dataclasses import dataclass

from helix_dbos.store.database import Database


@dataclass
class Inspection:
    db: Database
