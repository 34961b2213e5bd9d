-- Cron schedules. Earlier releases never read this table, and go on working beside it.

-- A worker takes a tick, starts its turn, and then moves next_tick on. If it dies in between, another repeats the
-- start from taken_request under the same idempotency key, whatever has become of the schedule's own request.
CREATE TABLE agent_schedules (
    key            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    next_tick      timestamptz NOT NULL,
    due_at         timestamptz NOT NULL,  -- next_tick, or later while a worker has the tick.
    taken_at       timestamptz,  -- Set from when next_tick is found to need a turn until that is recorded.
    last_tick      timestamptz,  -- The latest that was not skipped.
    format         smallint NOT NULL DEFAULT 1,
    name           text NOT NULL UNIQUE,
    tenant_id      text,
    cron           text NOT NULL,
    timezone       text NOT NULL,
    request        json NOT NULL,  -- The agent, the message and the options of each tick.
    taken_request  json,
    last_session   text,  -- NULL if the last tick was refused. The session may since have been deleted.
    last_message   text,  -- Its id in agent_mail, if it went through the mailbox.
    last_error     json
);

CREATE INDEX agent_schedules_due ON agent_schedules (due_at);
