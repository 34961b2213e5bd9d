"""The Django and Alembic examples, run as their readers would."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx

from helix_dbos.store.migrator import due_migrations
from tests.support.operating import ROOT, column, count
from tests.support.waiting import eventually_sync


def setting(example, tmp_path, url):
    """Where and how to run a copy of an example."""
    folder = shutil.copytree(ROOT / "examples" / example, tmp_path / example)
    homes = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), str(tmp_path))
    return {"cwd": folder, "env": {**os.environ, **homes, "HELIX_DATABASE_URL": url, "HELIX_MODEL": ""}}


def python(*arguments, **where):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=100, **where)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@contextmanager
def gunicorn(**where):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--bind", f"fd://{listener.fileno()}"]
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, pass_fds=[listener.fileno()], **where) as server,
            httpx.Client(base_url=address, timeout=60, trust_env=False) as client,
        ):
            try:
                yield client
            finally:
                server.terminate()
    assert server.returncode == 0


def test_the_django_app_answers_tickets_under_gunicorn_with_preload(empty_database_url, tmp_path):
    url, where = empty_database_url, setting("django_app", tmp_path, empty_database_url)
    python("manage.py", "migrate", **where)
    alive = "helix.agent_replicas WHERE alive_until > now()"
    with gunicorn(**where) as client:
        eventually_sync(lambda: count(url, alive) == 2)
        assert client.post("/tickets", data={"question": ""}).status_code == 400
        tickets = [client.post("/tickets", data={"question": "Where is it?"}).json()["id"] for _ in range(4)]
        for ticket in tickets:
            assert client.get(f"/tickets/{ticket}/reply").text == "Our delivery team has your question."
            assert client.get(f"/tickets/{ticket}").json() == {"topic": "delivery", "status": "completed"}

    assert column(url, "SELECT id FROM helpdesk_ticket ORDER BY id") == tickets
    assert count(url, alive) == 0


def test_djangos_transaction_decides_whether_the_run_exists(url, tmp_path):
    program = """
import django, pytest
django.setup()
from django.db import connection, transaction
from helix_dbos import Helix, InvalidInputError
from helpdesk.settings import DATABASE_URL

with Helix(DATABASE_URL, worker=False).blocking() as helix:
    with pytest.raises(InvalidInputError, match="autocommit"):
        helix.start("clerk", "hi", session_id="outside", transaction=connection)
    with transaction.atomic():
        helix.start("clerk", "hi", session_id="kept", transaction=connection)
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            helix.start("clerk", "hi", session_id="undone", transaction=connection)
            1 / 0
    with (block := transaction.atomic()):
        helix.start("clerk", "hi", session_id="undone too", transaction=block)
        transaction.set_rollback(True)
"""
    where = setting("django_app", tmp_path, url)
    where["env"]["DJANGO_SETTINGS_MODULE"] = "helpdesk.settings"
    python("-c", program, **where)
    assert column(url, "SELECT id FROM helix.agent_sessions") == ["kept"]


def test_the_alembic_revision_migrates_and_autogenerate_leaves_the_schema_alone(empty_database_url, tmp_path):
    commands = ["upgrade head", "downgrade base", "upgrade head", "check"]
    program = f"from alembic.config import main\nfor command in {commands}: main(command.split())"
    python("-c", program, **setting("alembic", tmp_path, empty_database_url))
    assert due_migrations(empty_database_url) == []
    assert column(empty_database_url, "SELECT version_num FROM alembic_version") == ["0002"]
