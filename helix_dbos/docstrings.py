"""Splitting a docstring into a tool's description and the descriptions of its parameters."""

import re
from collections.abc import Collection

import docstring_parser

# "Args:" in Google's style, or an underlined "Parameters" in NumPy's.
_HEADING = r"^[ \t]*(?:Args|Arguments|Params|Parameters|Other Parameters)(?::|[ \t]*\n[ \t]*-+)[ \t]*\n+"
_DEEPER_LINES = r"(?:\n*(?P=indent)[ \t]+\S.*\n)*"


def split_docstring(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the text without its notes on these parameters, and those notes by name.

    The rest is kept as it was written. The parser's own description would end at the first section.
    """
    notes = {
        note.arg_name: note.description or ""
        for note in docstring_parser.parse(text).params
        if note.arg_name in parameters
    }
    if not notes:
        return text, notes
    name = "|".join(map(re.escape, notes))
    entry = rf"(?P<indent>[ \t]*)(?:{name})[ \t]*(?:\(.*\)[ \t]*)?(?::.*)?\n{_DEEPER_LINES}\n*"
    field = rf"^(?P<indent>[ \t]*)[:@](?:param|arg|type) (?:[^:\n]* )?(?:{name}):.*\n{_DEEPER_LINES}"
    rest = text + "\n"
    for pattern in (rf"{_HEADING}(?:{entry})+", field):
        rest = re.sub(pattern, "", rest, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), notes
