from pydantic import BaseModel
from sqlalchemy import MetaData, create_engine, select

from helix_dbos import Helix, tool
from helix_dbos.store.location import sqlalchemy_url_of
from helix_dbos.store.tables import tables
from tests.support.agents import agent_calling


def test_the_definitions_agree_with_the_migrated_schema(url):
    engine, stored = create_engine(sqlalchemy_url_of(url)), MetaData(schema="helix")
    defined = tables().sessions.metadata.tables
    stored.reflect(engine, only=[table.name for table in defined.values()])
    engine.dispose()

    def shape(column):
        targets = {key.column.table.name for key in column.foreign_keys}
        return column.type.compile(engine.dialect), column.nullable, column.primary_key, targets

    assert len(defined) == 5
    for name, table in defined.items():
        assert {c.name: shape(c) for c in table.c} == {
            c.name: shape(stored.tables[name].c[c.name]) for c in table.c
        }


async def test_an_app_can_query_state_history_and_pending_calls(url):
    class Cart(BaseModel):
        total: int = 0

    @tool(requires_approval=True)
    def buy() -> str:
        """Buy."""
        return "bought"

    agent = agent_calling("buy", tools=[buy], state_type=Cart)
    async with Helix(url, agents=[agent]) as helix:
        for total in (5, 50):
            run = await helix.run(agent, "go", state={"total": total})

    t, engine = tables(), create_engine(sqlalchemy_url_of(url))
    query = (
        select(t.sessions.c.id, t.runs.c.id, t.pending.c.request["toolName"].as_string(), t.messages.c.role)
        .select_from(t.sessions.join(t.states).join(t.runs).join(t.pending).join(t.messages))
        .where(t.states.c.state["total"].as_integer() > 10, t.messages.c.position == 0)
    )
    with engine.connect() as connection:
        assert connection.execute(query).all() == [(run.session_id, run.run_id, "buy", "user")]
    engine.dispose()
