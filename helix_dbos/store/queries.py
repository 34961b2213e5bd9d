"""Loading the named queries in `sql/`."""

import re
from pathlib import Path

_NAMED = re.compile(r"^-- name: (\w+)\n(?:--.*\n)*", re.MULTILINE)


def load_queries(name: str) -> dict[str, str]:
    """Read `sql/NAME.sql`. A query begins at a line `-- name: ...`, and the comments under that describe it.

    In a query, `{schema}` stands for the schema's name, and `{other}` for an earlier query of the same file.
    """
    _, *pieces = _NAMED.split((Path(__file__).with_name("sql") / f"{name}.sql").read_text(encoding="utf-8"))
    queries: dict[str, str] = {}
    for title, text in zip(pieces[::2], pieces[1::2], strict=True):
        expanded = re.sub(r"\{(\w+)\}", lambda found: queries.get(found[1], found[0]), text)
        queries[title] = expanded.strip().removesuffix(";")
    return queries
