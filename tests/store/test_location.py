import traceback

import pytest
import sqlalchemy
from dbos._dbos_config import is_valid_database_url
from psycopg.conninfo import conninfo_to_dict

from helix_dbos.errors import InvalidInputError
from helix_dbos.store.location import check_schema, conninfo_of, parameters_of, sqlalchemy_url_of, url_of

PLAIN = {"user": "u", "password": "p", "host": "h", "port": "5", "dbname": "d"}
ODD = "a b+c@d/e:f?g%h'é#"
TWO_HOSTS = {"user": "u", "host": "a,b", "port": "1,2", "dbname": "d"}
FORMS = [
    ("postgresql://u:p@h:5/d", PLAIN),
    ("postgres://u:p@h:5/d\n", PLAIN),
    ("postgresql+psycopg2://u:p@h:5/d", PLAIN),
    ("user=u password=p host=h port=5 dbname=d", PLAIN),
    ("postgresql://u:p@ss@h:5/d", {**PLAIN, "password": "p@ss"}),
    (
        "postgresql+asyncpg://u:p@h:5/d?ssl=require&prepared_statement_cache_size=0",
        {**PLAIN, "sslmode": "require"},
    ),
    ("postgresql://u:p@h:5/d?pgbouncer=true", PLAIN),
    ("postgresql://u:p@h:5/d?schema=public&connection_limit=1&pool_timeout=0&pool=5", PLAIN),
    ("postgres://u:p@h:5/d?sslmode=verify-full&supa=base-pooler.x", {**PLAIN, "sslmode": "verify-full"}),
    ("postgres://u:p@h:5/d?sslmode=no-verify", {**PLAIN, "sslmode": "require"}),
    (
        "postgres://u:p@h:5/d?ssl=1&channel_binding=require",
        {**PLAIN, "sslmode": "require", "channel_binding": "require"},
    ),
    ("postgres://u:p@h:5/d?ssl=false&sslmode=require", {**PLAIN, "sslmode": "require"}),
    ('"postgresql://u:p@h:5/d"', PLAIN),
    ("postgresql://u:p@h:5/d?options=-csearch_path%3Dshop", {**PLAIN, "options": "-csearch_path=shop"}),
    ("postgresql://u:p@h:5/d?application_name=a+b%20c", {**PLAIN, "application_name": "a+b c"}),
    (
        sqlalchemy.URL.create("postgresql", "u", ODD, "h", 5, "d", {"options": "-c work_mem=8MB"}),
        {**PLAIN, "password": ODD, "options": "-c work_mem=8MB"},
    ),
    ("postgresql:///d?host=/run/my%20pg&port=5", {"host": "/run/my pg", "port": "5", "dbname": "d"}),
    ("postgresql://%2Frun%2Fpg/d", {"host": "/run/pg", "dbname": "d"}),
    ("postgresql://[::1]:5/d", {"host": "::1", "port": "5", "dbname": "d"}),
    ("postgresql://u@a:1,b:2/d", TWO_HOSTS),
    ("postgresql+psycopg://u@/d?host=a:1&host=b:2", TWO_HOSTS),
    ("host=h dbname='my db/é?'", {"host": "h", "dbname": "my db/é?"}),
]


def as_sqlalchemy_connects(url):
    parsed = sqlalchemy.make_url(url)
    _, arguments = parsed.get_dialect()().create_connect_args(parsed)
    return {key: str(value) for key, value in arguments.items() if key != "context"}


@pytest.mark.parametrize(("url", "expected"), FORMS)
def test_every_form_names_the_same_place_to_libpq_and_to_sqlalchemy(url, expected):
    assert conninfo_to_dict(conninfo_of(url)) == expected
    assert conninfo_to_dict(url_of(parameters_of(url))) == expected
    assert as_sqlalchemy_connects(sqlalchemy_url_of(url)) == expected
    assert is_valid_database_url(sqlalchemy_url_of(url))


def test_one_port_serves_every_host():
    assert as_sqlalchemy_connects(sqlalchemy_url_of("host=a,b port=5 dbname=d"))["port"] == "5,5"


def test_url_without_a_database_gets_the_one_libpq_would_choose(monkeypatch):
    monkeypatch.delenv("PGDATABASE", raising=False)
    assert sqlalchemy_url_of("postgresql://u@h") == "postgresql+psycopg://u@h/u"
    monkeypatch.setenv("PGDATABASE", "shop")
    assert sqlalchemy_url_of("postgresql://u@h") == "postgresql+psycopg://u@h/shop"


@pytest.mark.parametrize(
    "url",
    [
        "",
        None,
        b"postgresql://u:hunter2@h/d",
        "mysql://u:hunter2@h/d",
        "sqlite:///hunter2.db",
        "u:hunter2@h/d",
        "postgresql://u:hunter2/x@h/d",
        "postgresql://u:12/hunter2@h/d",
        "postgresql://u:hunter2?x@h/d",
        "postgresql://u:x?hunter2=y@h/d",
        "postgresql://h/d?password=x&hunter2",
        "postgresql://u:hunter2%zz@h/d",
        "postgresql://u:hunter2%ff@h/d",
        "postgresql://u:hunter2@h/d?nonsense=1",
        "postgresql://u:hunter2@h/d?conninfo=x",
        "postgresql://u:hunter2@h/d\0x",
        "postgresql://u:hunter2\ud800@h/d",
        "host=h password=my hunter2",
    ],
    ids=ascii,
)
def test_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(InvalidInputError) as refusal:
        conninfo_of(url)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    "option", ["schema=shop", "currentSchema=shop", "sslaccept=strict", "sslMode=require"]
)
def test_an_option_that_cannot_be_ignored_is_named(option):
    with pytest.raises(InvalidInputError, match=f"option '{option.partition('=')[0]}'"):
        conninfo_of(f"postgresql://u:p@h/d?pgbouncer=true&{option}")


@pytest.mark.parametrize("name", ["helix", "_x", "My-App_2", "a" * 63])
def test_good_schema_name_is_returned(name):
    assert check_schema(name) == name


@pytest.mark.parametrize("name", ["", "2a", "a b", 'a"b', "a\n", "é", "a" * 64, "pg_x", None])
def test_bad_schema_name_is_refused(name):
    with pytest.raises(InvalidInputError, match="cannot name the schema"):
        check_schema(name)
