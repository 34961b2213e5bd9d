"""Taking credentials, SQL and file paths out of an error's text before it leaves the process."""

import re

from helix_dbos.errors import printable

_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s,;&]+)"""
_NAME = r"""(?:\w++|"[^"]++")(?:\.(?:\w++|"[^"]++"))*+"""
_WORDS = r"""[\w\s.,"()*]{0,200}?"""
_END = r"""\s*+;?\s*+(?:$|['"`)\]])"""
_TEST = r"(?:[=<>!~]|(?:not\s+)?(?:in\s*\(|i?like\s+['$%:]|between\s+['$%:\d])|is\s+(?:not\s+)?null\b)"
_CLAUSE = (
    rf"""\b(?:(?:where|on)\s+(?:not\s+)?(?:exists\s*\(|[\w."()]++\s*{_TEST})"""
    rf"|(?:order|group)\s+by\s|limit\s+[\d$%:]\w*(?:\s+offset\s|{_END})"
    rf"|returning\s+(?:\*|{_NAME}(?:,|{_END})))"
)
# "Select one from the list" is English, so text that is not in capitals needs a statement's shape.
_STATEMENTS = (
    r"\[SQL:|\bLINE \d+:|\b(?:CREATE|ALTER|DROP|TRUNCATE)\s+[A-Z]{4,}\b",
    r"\b(?:SELECT|INSERT\s+INTO|DELETE\s+FROM|UPDATE\s+\S+\s+SET)\s",
    rf"(?i:\binsert\s+into\s+{_NAME}\s*(?:\(\s*{_NAME}\s*,|(?:\(\s*{_NAME}\s*\)\s*)?(?:values\s*\(|select\s)))",
    rf"(?i:\bupdate\s+{_NAME}(?:\s+(?:as\s+)?\w+)?\s+set\s+{_NAME}\s*=)",
    rf"(?i:\b(?:select\s(?>{_WORDS}\bfrom)|delete\s+from)\s{_WORDS}{_CLAUSE})",
    rf"(?i:\bselect\s+(?:(?:\w+\.)?\*|\w+\(){_WORDS}\bfrom\s)",
    rf"(?i:\bselect\s+{_NAME}(?:\s*,\s*{_NAME})+\s+from\s+{_NAME}{_END})",
    rf"""(?:^|(?<=: )|(?<=['"`]))(?:select\s+{_NAME}|delete)\s+from\s+{_NAME}{_END}""",
)
_RULES = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        # A statement has no reliable end, and its parameters follow it, so all the rest goes too.
        (rf"(?:{'|'.join(_STATEMENTS)}).*", "[sql]"),
        (r"(?i)\b[a-z][a-z0-9+.-]{0,30}://\S+", "[url]"),
        (r"(?i)\b(?:bearer\s+[\w.~+/=-]{8,}|(?-i:Basic)\s+[\w+/=]{12,})", "[secret]"),
        (r"\b(?:sk-[\w*-]{8,}|AIza[\w-]{20,})", "[secret]"),
        (rf"(?i)(password|passwd|pwd|secret|token|api[_-]?key)['\"]?\s*[=:]\s*{_VALUE}", r"\1=[secret]"),
        (rf"\b(host|hostaddr|port|user|dbname)={_VALUE}", r"\1=[hidden]"),
        (r'\b(server at|for user|host name) "[^"]*"(?: \([^)]*\))?(?:, port \d+)?', r"\1 [hidden]"),
        (r"(?<![\w/\]])(?:~|\.{1,2})?(?:/[^\s/'\"(),:;]+){2,}/?", "[path]"),
        (r"(?:\b[A-Za-z]:|\\\\[\w.-]+)\\[^\s'\"]+", "[path]"),
    )
]


def scrub(text: str) -> str:
    """Replace whatever looks like a URL, a secret, a statement or an absolute path with a marker."""
    text = printable(text)  # This bounds its length, since some of the patterns take more than linear time.
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text
