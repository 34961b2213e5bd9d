"""Takes a safeguard out of one database's functions, to show that the checks notice."""

import re

import psycopg

_DEFINITION = "SELECT pg_get_functiondef(%s::regproc)"


def remove_voiding(url):
    """Leave a plain read-back, which cannot keep a late write from landing."""
    _rewrite(url, "agent_read_back_v1", r"INSERT INTO agent_checkpoints [^;]*'void'[^;]*;", "")


def remove_fence(url):
    """Accept writes from a run's former owner. They are still pinned to the session's version."""
    _rewrite(url, "agent_refusal_v1", r"WHEN c \? 'epoch' AND", "WHEN false AND")
    _rewrite(url, "agent_flush_v2", r"AND epochs = field\[3\]::integer", "")


def reverse_mail(url):
    """Put each message ahead of those that wait."""
    _rewrite(
        url,
        "agent_effect_post_v1",
        r"greatest\(due, sent, counted.latest\)",
        "sent - counted.messages * interval '1 hour'",
    )


def lose_mail(url):
    """Let each message replace those that wait."""
    _rewrite(url, "agent_effect_post_v1", r"AND name = given->>'name'", "")


def strand_mail(url):
    """Never note that a session has mail, so that no worker looks for it after the run's end."""
    _rewrite(url, "agent_note_mail_v1", r"AND NOT held", "AND false")


def lose_results(url):
    """Owe `on_result` nothing."""
    _rewrite(url, "agent_owe_result_v1", r"IF NOT FOUND THEN", "IF true THEN")


def _rewrite(url, function, pattern, replacement):
    with psycopg.connect(url, autocommit=True) as connection:
        [definition] = connection.execute(_DEFINITION, [f"helix.{function}"]).fetchone()
        definition, changes = re.subn(pattern, replacement, definition)
        assert changes == 1, f"{function} no longer holds {pattern!r}"
        connection.execute(definition)
