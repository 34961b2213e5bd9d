-- Commits made of effects, an index of each history, stops that are owed to other services, room for stored shapes
-- to grow, a stream and queues whose cost does not depend on their neighbours, and mail, signals and owed results.
-- The release before this one goes on working on the migrated schema.
-- No table is rewritten. helix_dbos/store/sql/schema.sql shows the result, with its invariants.

-- All traffic queues behind a request for these locks, and a transaction may hold one while it wants another.
-- So each try is given up before Postgres would look for a deadlock. The weaker lock only ends an autovacuum.
DO $$
BEGIN
    LOCK agent_sessions, agent_runs, agent_chunks, agent_staging, agent_pending, agent_messages IN SHARE UPDATE EXCLUSIVE MODE;
    LOOP
        BEGIN
            SET LOCAL lock_timeout = '400ms';
            LOCK agent_sessions, agent_runs, agent_chunks, agent_staging, agent_pending, agent_messages;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
END $$;

ALTER TABLE agent_sessions
    ADD COLUMN guarded_due_at timestamptz,
    ADD COLUMN indexed_version bigint,
    ADD COLUMN more_usage jsonb,
    ADD COLUMN more_progress json,
    ADD COLUMN mail_due_at timestamptz,
    ADD COLUMN tenant_id text;

ALTER TABLE agent_runs ADD COLUMN more_usage jsonb;
ALTER TABLE agent_staging ADD COLUMN wait json;
ALTER TABLE agent_pending ADD COLUMN signal_key text;

UPDATE agent_runs r SET epochs = s.epoch FROM agent_sessions s
WHERE s.run_id = r.id AND s.status IN ('queued', 'active');

-- Checking a foreign key would read the session's row at every flush. A trigger deletes the chunks instead.
ALTER TABLE agent_chunks ADD COLUMN progress json, ADD COLUMN excerpt integer[], DROP CONSTRAINT agent_chunks_session_fkey;
ALTER TABLE agent_chunks RENAME TO agent_chunk_rows;
ALTER INDEX agent_chunks_pkey RENAME TO agent_chunk_rows_pkey;

DROP INDEX agent_sessions_by_metadata, agent_sessions_by_context;

CREATE INDEX agent_sessions_by_tenant ON agent_sessions (tenant_id, key) WHERE tenant_id IS NOT NULL;

-- Who takes turns: a tenant, or else a user. No id has a control character, so the two are never confused.
CREATE FUNCTION agent_lane_v1(tenant_id text, user_id text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(E'\t' || tenant_id, user_id, '')
$$;

-- Root runs that wait to be dispatched are found by agent, lane and user. All else that is due is found by its time.
CREATE INDEX agent_sessions_waiting
    ON agent_sessions (agent, agent_lane_v1(tenant_id, user_id), coalesce(user_id, ''), coalesce(due_at, guarded_due_at))
    WHERE status = 'queued' AND NOT dispatched AND stop IS NULL AND parent IS NULL;
CREATE INDEX agent_sessions_otherwise_due ON agent_sessions (coalesce(due_at, guarded_due_at))
    WHERE coalesce(due_at, guarded_due_at) IS NOT NULL
        AND NOT (status = 'queued' AND NOT dispatched AND stop IS NULL AND parent IS NULL);

-- Where each turn, notice, call and spawned companion is in a history, so that a run need not load all of it.
-- It is complete while the session's indexed_version is its version.
CREATE TABLE agent_facts (
    session   bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    position  integer NOT NULL,
    format    smallint NOT NULL DEFAULT 1,
    kind      text COLLATE "C" NOT NULL,
    name      text COLLATE "C" NOT NULL,
    PRIMARY KEY (session, kind, name, position)
);

CREATE INDEX agent_facts_turns ON agent_facts (session, position) WHERE kind = 'turn';

-- Stops that children in other services have yet to be sent. A row outlives its parent session.
CREATE TABLE agent_child_stops (
    created_at  timestamptz NOT NULL DEFAULT now(),
    due_at      timestamptz NOT NULL DEFAULT now(),
    attempts    integer NOT NULL DEFAULT 0,
    format      smallint NOT NULL DEFAULT 1,
    sending     boolean NOT NULL DEFAULT false,  -- A process has taken it, until due_at.
    child_id    text PRIMARY KEY,
    agent       text NOT NULL,  -- The parent's agent, whose definition has the child's address.
    request     json NOT NULL
);

CREATE INDEX agent_child_stops_due ON agent_child_stops (due_at);

-- What lists filter on. An index on agent_sessions itself would be written again by every turn.
CREATE TABLE agent_filters (
    session  bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    kind     text NOT NULL,  -- 'metadata' or 'context'
    value    jsonb NOT NULL,
    PRIMARY KEY (session, kind)
);

INSERT INTO agent_filters SELECT key, 'metadata', metadata FROM agent_sessions WHERE metadata <> '{}';
INSERT INTO agent_filters SELECT key, 'context', context FROM agent_sessions WHERE context <> '{}';

CREATE INDEX agent_filters_by_metadata ON agent_filters USING gin (value jsonb_path_ops) WHERE kind = 'metadata';
CREATE INDEX agent_filters_by_context ON agent_filters USING gin (value jsonb_path_ops) WHERE kind = 'context';

-- A row outlives its wait, without its body, so that a repeated key or a sender's handle still finds it.
CREATE TABLE agent_mail (
    key              bigint GENERATED ALWAYS AS IDENTITY,
    session          bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    sent_at          timestamptz NOT NULL,
    due_at           timestamptz NOT NULL,  -- Mail joins the history in the order of (due_at, key).
    attempt          uuid NOT NULL,  -- The write that posted it.
    withdrawal       uuid,  -- The write that withdrew it.
    run_id           uuid,  -- The run that read it.
    format           smallint NOT NULL DEFAULT 1,
    timer            boolean NOT NULL,
    unless_message   boolean NOT NULL,
    held             boolean NOT NULL,  -- A stop came while it waited.
    from_caller      boolean NOT NULL,
    call_id          text,  -- The tool call that sent it, if one did.
    id               text NOT NULL,  -- Its message's.
    mode             text NOT NULL CHECK (mode IN ('steer', 'queue', 'append')),
    role             text NOT NULL,
    name             text,  -- The sender's `key`.
    idempotency_key  text,
    fingerprint      text,
    body             json,  -- NULL once it is read or withdrawn.
    context          jsonb,
    metadata         jsonb,
    PRIMARY KEY (session, id)
);

CREATE INDEX agent_mail_waiting ON agent_mail (session, due_at, key) WHERE body IS NOT NULL;
CREATE UNIQUE INDEX agent_mail_by_key ON agent_mail (session, idempotency_key) WHERE idempotency_key IS NOT NULL;
-- A run's end puts its session in this index if mail waits, so no commit has to remember to.
CREATE INDEX agent_sessions_with_mail ON agent_sessions (mail_due_at)
    WHERE mail_due_at IS NOT NULL AND status IN ('completed', 'failed', 'interrupted');

CREATE TABLE agent_signals (
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    attempt     uuid NOT NULL,
    format      smallint NOT NULL DEFAULT 1,
    announced   boolean NOT NULL DEFAULT false,  -- The sessions that wait for it have been made due.
    key         text PRIMARY KEY,
    payload     json NOT NULL
);

CREATE INDEX agent_signals_by_age ON agent_signals (announced, created_at);
CREATE INDEX agent_pending_by_signal ON agent_pending (signal_key)
    WHERE signal_key IS NOT NULL AND listed AND NOT settled AND answer IS NULL;

-- Whoever ends a run may not know its agent, so the database has to.
CREATE TABLE agent_result_takers (
    seen_at  timestamptz NOT NULL DEFAULT now(),
    agent    text PRIMARY KEY
);

-- A copy of how a run ended, since an answer, a rewind or a later run may change that before it is delivered.
CREATE TABLE agent_results (
    key            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    session        bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    end_version    bigint NOT NULL,
    created_at     timestamptz NOT NULL DEFAULT now(),
    due_at         timestamptz DEFAULT now(),  -- NULL once it is parked.
    failing_since  timestamptz,
    run_id         uuid NOT NULL,
    attempts       integer NOT NULL DEFAULT 0,
    format         smallint NOT NULL DEFAULT 1,
    agent          text NOT NULL,
    status         text NOT NULL,
    error          text,  -- Why the last attempt failed.
    usage          bigint[],
    more_usage     jsonb,
    outcome        json,
    state          jsonb,
    context        jsonb NOT NULL,
    reply          json,
    questions      json
);

CREATE INDEX agent_results_due ON agent_results (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX agent_results_by_session ON agent_results (session, key);

-- One row.
CREATE TABLE agent_secrets (
    secret  uuid PRIMARY KEY DEFAULT gen_random_uuid()
);

INSERT INTO agent_secrets DEFAULT VALUES;

-- Why the write described by `c` may not go ahead on the locked row `s`, or NULL.
-- A writer says which format it knows, and the first release, which does not say, knows format 1.
CREATE OR REPLACE FUNCTION agent_refusal_v1(s agent_sessions, c jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN c ? 'epoch' AND (s.run_id, s.epoch, s.owner) IS DISTINCT FROM
            ((c->>'run')::uuid, (c->>'epoch')::integer, (c->>'owner')::uuid) THEN 'superseded'
        WHEN s.version IS DISTINCT FROM (c->>'version')::bigint THEN 'stale'
        WHEN s.format > coalesce((c->>'format')::integer, 1) THEN 'superseded'
        WHEN s.stop IS NOT NULL AND NOT c ? 'stopping' THEN 'stopped'
    END
$$;

-- The first release's sweep takes every session whose due_at has come, whatever its format. So a later format
-- keeps that time in guarded_due_at. Every statement still sets due_at, and these triggers move the value.
CREATE FUNCTION agent_guard_due_v1() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.guarded_due_at := NEW.due_at;
    NEW.due_at := NULL;
    RETURN NEW;
END $$;

CREATE TRIGGER agent_due_cleared BEFORE UPDATE OF due_at ON agent_sessions FOR EACH ROW
    WHEN (NEW.due_at IS NULL AND NEW.guarded_due_at IS NOT NULL) EXECUTE FUNCTION agent_guard_due_v1();
CREATE TRIGGER agent_due_set BEFORE UPDATE OF due_at, format ON agent_sessions FOR EACH ROW
    WHEN (NEW.due_at IS NOT NULL AND NEW.format > 1) EXECUTE FUNCTION agent_guard_due_v1();

-- A DBOS queue may give a run to a replica that does not know the session's format. Its claim then finds nothing,
-- and the run is due again at once.
CREATE FUNCTION agent_guard_claim_v1() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF EXISTS (SELECT FROM agent_replicas WHERE id = NEW.owner AND format >= OLD.format) THEN RETURN NEW; END IF;
    UPDATE agent_sessions SET epoch = epoch + 1, dispatched = false, due_at = now() WHERE key = OLD.key;
    RETURN NULL;
END $$;

CREATE TRIGGER agent_claimed BEFORE UPDATE OF owner ON agent_sessions FOR EACH ROW
    WHEN (OLD.format > 1 AND OLD.owner IS NULL AND NEW.owner IS NOT NULL AND NEW.version = OLD.version)
    EXECUTE FUNCTION agent_guard_claim_v1();

-- An owner that does not know a session's new format could commit nothing more, so it loses the run at once.
CREATE FUNCTION agent_guard_owner_v1() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE agent_sessions SET owner = NULL, epoch = epoch + 1, dispatched = false, status = 'queued', due_at = now()
    WHERE key = NEW.key AND NOT EXISTS (SELECT FROM agent_replicas WHERE id = NEW.owner AND format >= NEW.format);
    RETURN NULL;
END $$;

CREATE TRIGGER agent_owner_outgrown AFTER UPDATE OF format ON agent_sessions FOR EACH ROW
    WHEN (NEW.format > OLD.format AND NEW.owner IS NOT NULL) EXECUTE FUNCTION agent_guard_owner_v1();

-- Whoever runs a parent has to read its children, so a parent's format is never lower than theirs.
CREATE FUNCTION agent_raise_parent_format_v1() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    UPDATE agent_sessions SET format = NEW.format WHERE key = NEW.parent AND format < NEW.format;
    RETURN NULL;
END $$;

CREATE TRIGGER agent_format_raised AFTER UPDATE OF format ON agent_sessions FOR EACH ROW
    WHEN (NEW.format > OLD.format AND NEW.parent IS NOT NULL) EXECUTE FUNCTION agent_raise_parent_format_v1();

CREATE FUNCTION agent_excerpt_v1(body json, excerpt integer[]) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT convert_from(substring(convert_to(body::text, 'UTF8') FROM excerpt[2] FOR excerpt[3]), 'UTF8')
$$;

-- A row's body with the excerpt of a message, if it has one, put back in place of its marker.
CREATE FUNCTION agent_whole_chunks_v1(session_key bigint, marked text, excerpt integer[]) RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT replace(marked, E'\x1a', agent_excerpt_v1(body, excerpt)) FROM agent_messages
        WHERE session = session_key AND position = excerpt[1]);
END $$;

-- The stream as readers see it. The first release takes this for a table.
CREATE VIEW agent_chunks AS
SELECT session, first_sequence, last_sequence, format,
    CASE WHEN excerpt IS NULL THEN body ELSE agent_whole_chunks_v1(session, body, excerpt) END AS body, progress
FROM agent_chunk_rows;

CREATE FUNCTION agent_insert_chunks_v1() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO agent_chunk_rows (session, first_sequence, last_sequence, body)
    VALUES (NEW.session, NEW.first_sequence, NEW.last_sequence, NEW.body);
    RETURN NEW;
END $$;

CREATE TRIGGER agent_chunks_inserted INSTEAD OF INSERT ON agent_chunks FOR EACH ROW EXECUTE FUNCTION agent_insert_chunks_v1();

-- A rewind deletes messages and an erasure rewrites them, but their chunks stay. So those get their excerpts back.
CREATE FUNCTION agent_restore_excerpts_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET enable_nestloop = off SET jit = off AS $$
DECLARE
    kept bigint[] := ARRAY(
        SELECT key FROM agent_sessions WHERE key = ANY (ARRAY(SELECT DISTINCT session FROM former WHERE role = 'tool')));
BEGIN
    IF kept = '{}' THEN RETURN NULL; END IF;
    UPDATE agent_chunk_rows c SET body = replace(c.body, E'\x1a', agent_excerpt_v1(m.body, c.excerpt)), excerpt = NULL
    FROM former m WHERE c.session = ANY (kept) AND (m.session, m.position) = (c.session, c.excerpt[1]);
    RETURN NULL;
END $$;

CREATE TRIGGER agent_messages_deleted AFTER DELETE ON agent_messages REFERENCING OLD TABLE AS former
    FOR EACH STATEMENT EXECUTE FUNCTION agent_restore_excerpts_v1();
CREATE TRIGGER agent_messages_rewritten AFTER UPDATE ON agent_messages REFERENCING OLD TABLE AS former
    FOR EACH STATEMENT EXECUTE FUNCTION agent_restore_excerpts_v1();

-- Stores those of `chunks`, numbered from `first`, that are past `head`, and returns the new head.
-- One writer numbers a session's chunks, so sending some again is harmless. A row ends at about 64 KB.
-- `excerpt` goes with the row that has the marker. It runs under its caller's settings.
CREATE FUNCTION agent_append_chunks_v2(session bigint, head bigint, first bigint, chunks text, excerpt integer[])
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    lines text[] := string_to_array(chunks, E'\n');
    last bigint := first + cardinality(lines) - 1;
BEGIN
    IF last IS NULL OR last <= head THEN
        RETURN head;
    ELSIF first > head + 1 THEN
        RAISE EXCEPTION 'chunk % would leave a gap after %', first, head;
    ELSIF first = head + 1 AND octet_length(chunks) <= 65536 THEN
        INSERT INTO agent_chunk_rows (session, first_sequence, last_sequence, body, excerpt)
        VALUES (session, first, last, chunks, excerpt);
    ELSE
        INSERT INTO agent_chunk_rows (session, first_sequence, last_sequence, body, excerpt)
        SELECT session, head + min(n), head + max(n), string_agg(line, E'\n' ORDER BY n),
            CASE WHEN bool_or(strpos(line, E'\x1a') > 0) THEN excerpt END
        FROM (
            SELECT line, n, sum(octet_length(line)) OVER (ORDER BY n) / 65536 AS part
            FROM unnest(lines[head + 2 - first:]) WITH ORDINALITY sent (line, n)) parts
        GROUP BY part;
    END IF;
    RETURN last;
END $$;

CREATE OR REPLACE FUNCTION agent_append_chunks_v1(session bigint, head bigint, first bigint, chunks text)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN agent_append_chunks_v2(session, head, first, chunks, NULL);
END $$;

-- Stores a call's start mark, its wait, or its result and the mail that goes with it. Fenced like a commit, but the version stays.
CREATE OR REPLACE FUNCTION agent_stage_v1(c jsonb, new_result json, chunks text, new_writes jsonb)
RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    s agent_sessions;
    refusal text;
BEGIN
    PERFORM set_config('lock_timeout', c->>'patience', true) WHERE c ? 'patience';
    SELECT * INTO s FROM agent_sessions WHERE key = (c->>'session')::bigint FOR NO KEY UPDATE;
    s.context := NULL;
    s.metadata := NULL;
    refusal := agent_refusal_v1(s, c);
    IF refusal IS NOT NULL THEN RETURN refusal; END IF;
    -- A read-back voids under this same lock, so this check cannot miss it.
    IF EXISTS (SELECT FROM agent_checkpoints WHERE id = (c->>'attempt')::uuid) THEN RETURN 'stale'; END IF;

    INSERT INTO agent_staging (session, call_id, attempt, starts, wave, final, result, writes, wait)
    VALUES (s.key, c->>'call', (c->>'attempt')::uuid, (c->>'starts')::smallint, (c->>'wave')::smallint,
        (c->>'final')::boolean, new_result, new_writes, (c->>'wait')::json)
    ON CONFLICT (session, call_id) DO UPDATE SET attempt = excluded.attempt, starts = excluded.starts,
        wave = excluded.wave, final = excluded.final, result = excluded.result, writes = excluded.writes,
        wait = excluded.wait;
    IF c ? 'wait' THEN PERFORM agent_require_format_2_v1(s.key); END IF;
    IF c ? 'effects' THEN s := agent_apply_v1(s, c, NULL, NULL); END IF;
    s.stream_head := agent_lock_stream_v1(s.key, s.run_id, s.stream_head);
    UPDATE agent_sessions SET progress = (c->>'progress')::json,
        stream_head = agent_append_chunks_v1(s.key, s.stream_head, (c->>'first')::bigint, chunks)
    WHERE key = s.key;
    RETURN s.key;
END $$;

-- Settles an attempt whose reply was lost. Voiding comes first: it waits for the write if that is in
-- flight, and makes it fail if it comes later. Only then is what is read final.
CREATE OR REPLACE FUNCTION agent_read_back_v1(attempt_id uuid, session_key bigint, session_id text, staged boolean)
RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    applied bigint;
BEGIN
    INSERT INTO agent_checkpoints (id, kind) VALUES (attempt_id, 'void') ON CONFLICT (id) DO NOTHING;
    IF staged THEN
        -- Staging and posting write no checkpoint to collide with, so wait on the session instead. An update,
        -- not a bare lock, so that a late attempt fails at any isolation level.
        UPDATE agent_sessions SET version = version WHERE key = session_key;
        SELECT session INTO applied FROM agent_staging WHERE session = session_key AND attempt = attempt_id
        UNION ALL SELECT session FROM agent_mail WHERE session = session_key AND attempt = attempt_id;
    ELSE
        SELECT session INTO applied FROM agent_checkpoints WHERE id = attempt_id;
    END IF;
    RETURN json_build_object('applied', applied, 'session', (
        SELECT json_build_object('key', key, 'version', version, 'run', run_id, 'epoch', epoch, 'owner', owner)
        FROM agent_sessions WHERE id = session_id));
END $$;

-- Waits for any flush of a run's tokens, keeps others out, and returns the stream's true head.
CREATE FUNCTION agent_lock_stream_v1(session_key bigint, run uuid, head bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM agent_runs WHERE id = run FOR NO KEY UPDATE;
    RETURN coalesce((SELECT max(last_sequence) FROM agent_chunk_rows WHERE session = session_key AND last_sequence > head), head);
END $$;

-- A run that changes hands fences its flushes, and gets a session row that is up to date with its chunks.
CREATE FUNCTION agent_hand_over_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    UPDATE agent_runs SET epochs = NEW.epoch WHERE id = NEW.run_id;
    NEW.stream_head := agent_lock_stream_v1(OLD.key, OLD.run_id, OLD.stream_head);
    NEW.progress := coalesce((
        SELECT progress FROM agent_chunk_rows WHERE session = OLD.key AND last_sequence > OLD.stream_head AND progress IS NOT NULL
        ORDER BY last_sequence DESC LIMIT 1), OLD.progress);
    RETURN NEW;
END $$;

CREATE TRIGGER agent_epoch_raised BEFORE UPDATE OF epoch ON agent_sessions FOR EACH ROW
    WHEN (NEW.epoch > OLD.epoch AND NEW.run_id = OLD.run_id AND NEW.version = OLD.version)
    EXECUTE FUNCTION agent_hand_over_v1();

-- This fires after the foreign keys have deleted the session's runs, and so after any flush that was under way.
CREATE FUNCTION agent_delete_chunks_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM agent_chunk_rows WHERE session = OLD.key;
    RETURN NULL;
END $$;

CREATE TRIGGER agent_deleted AFTER DELETE ON agent_sessions FOR EACH ROW EXECUTE FUNCTION agent_delete_chunks_v1();

-- Stores buffered chunks for the sessions of `runs`, and returns the keys of those that took them. Batches are as
-- for agent_flush_v1, with a last field that says whether their progress is new. It only inserts, so it leaves no
-- dead rows to step over while an old transaction keeps Postgres from pruning them.
-- The first release's readers go by the session's row. With `publish`, that is kept up to date for them.
CREATE FUNCTION agent_flush_v2(writer uuid, runs uuid[], batches text, publish boolean)
RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    stored text;
BEGIN
    -- What follows needs a new snapshot once it has its locks.
    IF current_setting('transaction_isolation') <> 'read committed' THEN RETURN agent_flush_v1(writer, batches); END IF;
    runs := ARRAY(SELECT id FROM agent_runs WHERE id = ANY (runs) AND status IS NULL FOR NO KEY UPDATE SKIP LOCKED);
    WITH batch AS MATERIALIZED (
        SELECT r.key, r.head, field[4]::bigint AS first, field[5] AS progress, field[7]::boolean AS progressed,
            string_to_array(field[6], E'\n') AS lines
        FROM string_to_table(batches, E'\x1e') sent, string_to_array(sent, E'\x1f') field, LATERAL (
            SELECT session AS key, coalesce((
                SELECT max(last_sequence) FROM agent_chunk_rows WHERE session = r.session AND last_sequence > r.start_sequence
            ), start_sequence) AS head
            FROM agent_runs r WHERE id = field[2]::uuid AND epochs = field[3]::integer LIMIT 1) r
        WHERE field[2]::uuid = ANY (runs) AND field[4]::bigint <= r.head + 1
    ), fresh AS (
        SELECT *, first + cardinality(lines) - 1 AS last FROM batch WHERE first + cardinality(lines) - 1 > head
    ), appended AS (
        INSERT INTO agent_chunk_rows (session, first_sequence, last_sequence, body, progress)
        SELECT key, head + 1, last, array_to_string(lines[head + 2 - first:], E'\n'),
            CASE WHEN progressed THEN progress::json END
        FROM fresh
    ), published AS (
        UPDATE agent_sessions s SET stream_head = fresh.last, progress = fresh.progress::json FROM fresh
        WHERE publish AND s.key = fresh.key AND s.key = ANY (ARRAY(
            SELECT key FROM agent_sessions WHERE key = ANY (ARRAY(SELECT key FROM fresh)) FOR NO KEY UPDATE SKIP LOCKED))
    )
    SELECT coalesce(string_agg(key::text, ' '), '') INTO stored FROM batch;
    RETURN stored;
END $$;

CREATE FUNCTION agent_copy_filter_v1() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO agent_filters (session, kind, value)
    VALUES (NEW.key, TG_ARGV[0], CASE TG_ARGV[0] WHEN 'metadata' THEN NEW.metadata ELSE NEW.context END)
    ON CONFLICT (session, kind) DO UPDATE SET value = excluded.value;
    RETURN NULL;
END $$;

CREATE TRIGGER agent_metadata_set AFTER UPDATE OF metadata ON agent_sessions FOR EACH ROW
    WHEN (NEW.metadata <> OLD.metadata) EXECUTE FUNCTION agent_copy_filter_v1('metadata');
CREATE TRIGGER agent_context_set AFTER UPDATE OF context ON agent_sessions FOR EACH ROW
    WHEN (NEW.context <> OLD.context) EXECUTE FUNCTION agent_copy_filter_v1('context');

-- Locks a session and all beneath it, parents first, waiting at most `patience` for each. Returns its key.
CREATE FUNCTION agent_lock_tree_v1(session_key bigint, patience text)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    level bigint[];
BEGIN
    PERFORM set_config('lock_timeout', patience, true);
    level := ARRAY(SELECT key FROM agent_sessions WHERE key = session_key FOR NO KEY UPDATE);
    WHILE level <> '{}' LOOP
        level := ARRAY(SELECT key FROM agent_sessions WHERE parent = ANY (level) ORDER BY key FOR NO KEY UPDATE);
    END LOOP;
    RETURN session_key;
END $$;

-- Takes up to `room` of the root runs that wait for these agents, and puts each off by `again` in case its taker
-- dies. Each agent's lanes take turns, beginning after the one that is given, and so do the users in a lane,
-- beginning after the one that `served` has for it. Each user gives their oldest run. `held` counts each lane's
-- runs, and a lane that has `share` gets no more.
CREATE FUNCTION agent_take_turns_v1(
    agents text[], lane_agent text, lane text, served jsonb, room integer, held jsonb, share integer, again interval,
    known_format integer
) RETURNS TABLE (id text, run_id uuid, epoch integer, agent text, tenant_id text, user_id text)
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off AS $$
#variable_conflict use_column
DECLARE
    took boolean := true;  -- Whether another round of the lanes may find anything.
    after_user text;
    taken record;
BEGIN
    WHILE room > 0 LOOP
        SELECT agent, agent_lane_v1(tenant_id, user_id) INTO lane_agent, lane FROM agent_sessions
        WHERE status = 'queued' AND NOT dispatched AND stop IS NULL AND parent IS NULL
            AND (agent, agent_lane_v1(tenant_id, user_id)) > (lane_agent, lane)
        ORDER BY 1, 2 LIMIT 1;
        IF NOT FOUND THEN
            EXIT WHEN NOT took;
            SELECT '', '', false INTO lane_agent, lane, took;
        ELSIF lane_agent <> ALL (agents) THEN
            SELECT coalesce(max(agent_lane_v1(tenant_id, user_id)), lane) INTO lane FROM agent_sessions
            WHERE status = 'queued' AND NOT dispatched AND stop IS NULL AND parent IS NULL AND agent = lane_agent;
        ELSIF lane = '' OR coalesce((held->>lane)::integer, 0) < share THEN
            after_user := served->>lane;
            LOOP
                UPDATE agent_sessions SET dispatched = true, due_at = now() + again WHERE key = (
                    SELECT key FROM agent_sessions
                    WHERE status = 'queued' AND NOT dispatched AND stop IS NULL AND parent IS NULL
                        AND agent = lane_agent AND agent_lane_v1(tenant_id, user_id) = lane
                        AND coalesce(user_id, '') >= coalesce(after_user || E'\x01', '')  -- The least text after it.
                        AND coalesce(due_at, guarded_due_at) <= now() AND format <= known_format
                    ORDER BY coalesce(user_id, ''), coalesce(due_at, guarded_due_at) LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
                RETURNING id, run_id, epoch, agent, tenant_id, user_id INTO taken;
                EXIT WHEN FOUND OR after_user IS NULL;
                after_user := NULL;
            END LOOP;
            CONTINUE WHEN taken.id IS NULL;
            RETURN QUERY SELECT taken.id, taken.run_id, taken.epoch, taken.agent, taken.tenant_id, taken.user_id;
            IF taken.tenant_id IS NOT NULL THEN served := served || jsonb_build_object(lane, coalesce(taken.user_id, '')); END IF;
            SELECT true, room - 1, held || jsonb_build_object(lane, coalesce((held->>lane)::integer, 0) + 1)
            INTO took, room, held;
        END IF;
    END LOOP;
END $$;

-- Keeps the first release away from a session from now on, unless it is in the middle of a run of it.
CREATE FUNCTION agent_require_format_2_v1(session_key bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_sessions s SET format = 2 WHERE key = session_key AND format < 2
        AND (owner IS NULL OR EXISTS (SELECT FROM agent_replicas WHERE id = s.owner AND format >= 2));
END $$;

-- Mail that came in the middle of such a run keeps that release away once it has let go of the run.
CREATE FUNCTION agent_guard_mail_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    PERFORM agent_require_format_2_v1(NEW.key) WHERE EXISTS (SELECT FROM agent_mail WHERE session = NEW.key AND body IS NOT NULL);
    RETURN NULL;
END $$;

CREATE TRIGGER agent_let_go AFTER UPDATE OF owner ON agent_sessions FOR EACH ROW
    WHEN (NEW.format < 2 AND OLD.owner IS NOT NULL AND NEW.owner IS NULL) EXECUTE FUNCTION agent_guard_mail_v1();

-- Brings a locked session's mail_due_at up to date with its mailbox.
CREATE FUNCTION agent_note_mail_v1(session_key bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_sessions SET updated_at = now(), mail_due_at = (
        SELECT min(due_at) FROM agent_mail WHERE session = session_key AND body IS NOT NULL AND NOT held)
    WHERE key = session_key;
END $$;

-- A caller has said something: mail that a stop has held may go on and, if it was a message, timers that waited
-- for none to come are withdrawn.
CREATE FUNCTION agent_heard_v1(session_key bigint, releases boolean, is_message boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_mail SET held = false WHERE releases AND session = session_key AND body IS NOT NULL AND held;
    UPDATE agent_mail SET body = NULL, context = NULL, metadata = NULL
    WHERE is_message AND session = session_key AND body IS NOT NULL AND unless_message;
END $$;

CREATE FUNCTION agent_hold_due_mail_v1(session_key bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_mail SET held = true
    WHERE session = session_key AND body IS NOT NULL AND mode <> 'append' AND due_at <= clock_timestamp();
END $$;

-- A stop that falls between two runs has no run to flag, but holds the mail that would start the next. The tree is locked.
CREATE FUNCTION agent_hold_idle_mail_v1(session_key bigint) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    level bigint[] := ARRAY[session_key];
BEGIN
    WHILE level <> '{}' LOOP
        PERFORM agent_hold_due_mail_v1(key), agent_note_mail_v1(key) FROM agent_sessions
        WHERE key = ANY (level) AND mail_due_at IS NOT NULL AND status IN ('completed', 'failed', 'interrupted');
        level := ARRAY(SELECT key FROM agent_sessions WHERE parent = ANY (level));
    END LOOP;
END $$;

-- Mail is held as the stop is asked for, and not as it is committed. What is sent in between is meant to come after.
CREATE FUNCTION agent_hold_mail_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    PERFORM agent_hold_due_mail_v1(NEW.key);
    SELECT min(due_at) INTO NEW.mail_due_at FROM agent_mail WHERE session = NEW.key AND body IS NOT NULL AND NOT held;
    RETURN NEW;
END $$;

CREATE TRIGGER agent_stop_asked BEFORE UPDATE OF stop ON agent_sessions FOR EACH ROW
    WHEN (NEW.stop IS NOT NULL AND NEW.mail_due_at IS NOT NULL) EXECUTE FUNCTION agent_hold_mail_v1();

-- Withdraws a waiting message by its id or its name. Says whether `attempt_id` has done so, now or before, or
-- returns NULL if there is no such session. An attempt voids itself, so a copy that arrives late takes nothing.
CREATE FUNCTION agent_withdraw_v1(session_id text, message_id text, message_name text, attempt_id uuid, patience text)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    s agent_sessions;
    is_first boolean;
BEGIN
    PERFORM set_config('lock_timeout', patience, true);
    INSERT INTO agent_checkpoints (id, kind) VALUES (attempt_id, 'void') ON CONFLICT (id) DO NOTHING;
    is_first := FOUND;
    SELECT key INTO s.key FROM agent_sessions WHERE id = session_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN RETURN NULL; END IF;
    IF is_first THEN
        s := agent_effect_withdraw_v1(s, jsonb_build_object('id', message_id, 'name', message_name), attempt_id);
    END IF;
    RETURN EXISTS (SELECT FROM agent_mail WHERE session = s.key AND withdrawal = attempt_id);
END $$;

-- Makes the sessions that wait for a stored signal due, and returns their ids. One that is locked is left for a
-- later call. A commit that begins a wait shares the key's lock, so it either sees the signal or is seen here.
CREATE FUNCTION agent_announce_v1(signal text) RETURNS text[]
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    waiting bigint[];
    woken text[];
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('helix signal'), hashtext(signal)) THEN RETURN '{}'; END IF;
    waiting := ARRAY(SELECT DISTINCT session FROM agent_pending
        WHERE signal_key = signal AND listed AND NOT settled AND answer IS NULL);
    WITH due AS (
        UPDATE agent_sessions SET due_at = now() WHERE key = ANY (ARRAY(
            SELECT key FROM agent_sessions WHERE key = ANY (waiting) AND status = 'paused' FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO woken FROM due;
    UPDATE agent_signals SET announced = true WHERE key = signal AND cardinality(woken) = cardinality(waiting);
    RETURN woken;
END $$;

-- A trigger, so that the first release's commits owe their results too.
CREATE FUNCTION agent_owe_result_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    PERFORM FROM agent_sessions s JOIN agent_result_takers USING (agent) WHERE s.key = NEW.session AND s.parent IS NULL;
    IF NOT FOUND THEN RETURN NULL; END IF;
    INSERT INTO agent_results
        (session, end_version, run_id, agent, status, usage, more_usage, outcome, context, state, reply, questions)
    SELECT s.key, NEW.end_version, NEW.id, s.agent, NEW.status, NEW.usage, NEW.more_usage, NEW.outcome, s.context,
        (SELECT state FROM agent_states WHERE session = s.key),
        (SELECT to_json(m) FROM agent_messages m WHERE session = s.key AND position = NEW.reply_position),
        (SELECT json_agg(p ORDER BY key) FROM agent_pending p WHERE session = s.key AND NOT settled AND answer IS NULL)
    FROM agent_sessions s WHERE s.key = NEW.session;
    RETURN NULL;
END $$;

CREATE TRIGGER agent_run_ended AFTER UPDATE OF status ON agent_runs FOR EACH ROW
    WHEN (NEW.entry NOT IN ('fork', 'create')) EXECUTE FUNCTION agent_owe_result_v1();

-- The effects of a commit. Each takes the session's row as the commit has it so far, and returns it with its own
-- changes, which agent_commit_v2 then stores. They run under that function's settings.

CREATE FUNCTION agent_effect_open_v1(INOUT s agent_sessions, run jsonb) LANGUAGE plpgsql AS $$
BEGIN
    s.run_id := run->>'id';
    s.owner := run->>'owner';
    s.epoch := 1;
    s.dispatched := s.owner IS NOT NULL;
    s.status := CASE WHEN s.dispatched THEN 'active' ELSE 'queued' END;
    s.due_at := CASE WHEN NOT s.dispatched THEN now() END;
    INSERT INTO agent_runs (id, session, start_version, start_sequence, entry, claims, idempotency_key, fingerprint)
    VALUES (s.run_id, s.key, s.version, (run->>'after')::bigint, run->>'entry', s.dispatched::integer,
        run->>'key', run->>'fingerprint');
    IF EXISTS (SELECT FROM agent_mail WHERE session = s.key AND body IS NOT NULL) THEN
        PERFORM agent_heard_v1(s.key, true, (run->>'said')::boolean);
        PERFORM agent_note_mail_v1(s.key);
    END IF;
END $$;

-- Adds keyed counts up. An amount of money stays text, so that no reader takes it for a float.
CREATE FUNCTION agent_add_usage_v1(total jsonb, more jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT coalesce(total, '{}')
            || jsonb_object_agg(key, CASE jsonb_typeof(value) WHEN 'string' THEN to_jsonb(sum::text) ELSE to_jsonb(sum) END)
        FROM jsonb_each(more), LATERAL (SELECT (more->>key)::numeric + coalesce((total->>key)::numeric, 0) AS sum) added), total);
END $$;

CREATE FUNCTION agent_effect_end_v1(INOUT s agent_sessions, ending jsonb) LANGUAGE plpgsql AS $$
DECLARE
    used bigint[] := ending->>'usage';
    more jsonb := nullif(ending->'moreUsage', 'null');
BEGIN
    IF s.status IN ('queued', 'active') THEN  -- A paused run that is stopped was counted at its pause.
        s.usage := ARRAY[s.usage[1] + used[1], s.usage[2] + used[2], s.usage[3] + used[3], s.usage[4] + used[4]];
        IF more IS NOT NULL THEN s.more_usage := agent_add_usage_v1(s.more_usage, more); END IF;
    END IF;
    s.status := ending->>'status';
    s.owner := NULL;
    s.stop := NULL;
    s.due_at := NULL;
    UPDATE agent_runs SET status = s.status, end_version = s.version, end_sequence = s.stream_head,
        ended_at = now(), expired = false, epochs = s.epoch, usage = used, more_usage = coalesce(more, more_usage),
        reply_position = (ending->>'reply')::integer, outcome = (ending->>'outcome')::json
    WHERE id = s.run_id;
END $$;

-- `messages` has a line "role microseconds body" for each new message, or "staged microseconds call_id" to
-- promote a result. The facts' positions count from the first of them.
CREATE FUNCTION agent_effect_append_v1(INOUT s agent_sessions, facts jsonb, messages text) LANGUAGE plpgsql AS $$
DECLARE
    line text;
    role text;
    at text;
    rest text;
    body json;
BEGIN
    IF facts <> '[]' THEN
        INSERT INTO agent_facts (session, position, kind, name)
        SELECT s.key, s.message_count + (fact->>'position')::integer, fact->>'kind', fact->>'name'
        FROM jsonb_array_elements(facts) fact ON CONFLICT DO NOTHING;
        IF facts @> '[{"kind": "handoff"}]' THEN UPDATE agent_sessions SET format = 2 WHERE key = s.key AND format < 2; END IF;
    END IF;
    FOREACH line IN ARRAY string_to_array(messages, E'\n') LOOP
        role := split_part(line, ' ', 1);
        at := split_part(line, ' ', 2);
        rest := substr(line, length(role) + length(at) + 3);
        IF role = 'staged' THEN
            SELECT 'tool', (SELECT result FROM agent_staging WHERE session = s.key AND call_id = rest) INTO role, body;
        ELSE
            body := rest::json;
        END IF;
        INSERT INTO agent_messages (session, position, run_id, created_at, role, body)
        VALUES (s.key, s.message_count, s.run_id, 'epoch'::timestamptz + at::bigint * interval '1 microsecond', role, body);
        s.message_count := s.message_count + 1;
    END LOOP;
END $$;

CREATE FUNCTION agent_effect_rewind_v1(INOUT s agent_sessions, point jsonb) LANGUAGE plpgsql AS $$
BEGIN
    s.message_count := point->>'count';
    DELETE FROM agent_messages WHERE session = s.key AND position >= s.message_count;
    DELETE FROM agent_facts WHERE session = s.key AND position >= s.message_count;
    UPDATE agent_checkpoints SET retired = true
    WHERE session = s.key AND version > (point->>'version')::bigint AND NOT retired;
END $$;

CREATE FUNCTION agent_effect_copy_v1(INOUT s agent_sessions, source jsonb) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO agent_checkpoints
        (id, session, version, stream_head, created_at, run_id, message_count, step, kind, changes)
    SELECT gen_random_uuid(), s.key, k.version, 0, k.created_at, k.run_id, k.message_count, k.step, k.kind, k.changes
    FROM agent_checkpoints k
    WHERE k.session = (source->>'key')::bigint AND k.version <= (source->>'version')::bigint AND NOT k.retired
    ORDER BY k.version;
    UPDATE agent_sessions fork SET format = origin.format FROM agent_sessions origin
    WHERE fork.key = s.key AND origin.key = (source->>'key')::bigint AND origin.format > fork.format;
    s.version := (source->>'version')::bigint + 1;
END $$;

CREATE FUNCTION agent_effect_reindex_v1(INOUT s agent_sessions, facts jsonb) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM agent_facts WHERE session = s.key;
    INSERT INTO agent_facts (session, position, kind, name)
    SELECT s.key, fact.position, fact.kind, fact.name
    FROM jsonb_to_recordset(facts) fact (position integer, kind text, name text);
    s.indexed_version := s.version - 1;
END $$;

CREATE FUNCTION agent_effect_state_v1(INOUT s agent_sessions, new_state jsonb) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO agent_states (session, version, state) VALUES (s.key, s.version, new_state)
    ON CONFLICT (session) DO UPDATE SET version = excluded.version, state = excluded.state;
END $$;

CREATE FUNCTION agent_effect_attributes_v1(INOUT s agent_sessions, given jsonb) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_sessions SET context = (given->>'context')::jsonb WHERE key = s.key AND given ? 'context';
    UPDATE agent_sessions SET metadata = (given->>'metadata')::jsonb WHERE key = s.key AND given ? 'metadata';
END $$;

CREATE FUNCTION agent_effect_start_v1(INOUT s agent_sessions, call_ids jsonb, attempt_id uuid) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO agent_staging (session, call_id, attempt, starts)
    SELECT s.key, call_id, attempt_id, 1 FROM jsonb_array_elements_text(call_ids) call_id;
END $$;

CREATE FUNCTION agent_effect_unstage_v1(INOUT s agent_sessions, call_ids jsonb) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM agent_staging
    WHERE session = s.key AND call_id = ANY (ARRAY(SELECT jsonb_array_elements_text(call_ids)));
END $$;

CREATE FUNCTION agent_effect_rebase_v1(INOUT s agent_sessions, new_writes jsonb) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_staging SET writes = w.value::jsonb
    FROM jsonb_each_text(new_writes) w WHERE session = s.key AND call_id = w.key;
END $$;

CREATE FUNCTION agent_effect_ask_v1(INOUT s agent_sessions, questions jsonb) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('helix signal'), hashtext(q.signal)), agent_require_format_2_v1(s.key)
    FROM jsonb_to_recordset(questions) q (signal text) WHERE q.signal IS NOT NULL;
    INSERT INTO agent_pending (session, call_id, kind, request, created_at, expires_at, listed, signal_key)
    SELECT s.key, q.id, q.kind, q.request::json, q.at, q.until, NOT s.delegated, q.signal
    FROM jsonb_to_recordset(questions) q (id text, kind text, request text, at timestamptz, until timestamptz, signal text)
    ON CONFLICT (session, call_id) DO UPDATE SET request = excluded.request, answer = NULL,
        created_at = excluded.created_at, expires_at = excluded.expires_at, settled = false;
END $$;

CREATE FUNCTION agent_effect_answer_v1(INOUT s agent_sessions, answers jsonb) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_pending p SET answer = a.value::json
    FROM jsonb_each_text(answers) a WHERE p.session = s.key AND p.call_id = a.key;
END $$;

CREATE FUNCTION agent_effect_close_v1(INOUT s agent_sessions, call_ids jsonb) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_pending SET settled = true
    WHERE session = s.key AND call_id = ANY (ARRAY(SELECT jsonb_array_elements_text(call_ids)));
END $$;

CREATE FUNCTION agent_effect_stop_children_v1(INOUT s agent_sessions, given jsonb) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM agent_request_stop_v1(agent_lock_tree_v1(key, current_setting('lock_timeout')), run_id, (given->>'stop')::json, false)
    FROM agent_sessions
    WHERE parent = s.key AND delegated AND status IN ('queued', 'active', 'paused');
    INSERT INTO agent_child_stops (child_id, agent, request)
    SELECT owed.child_id, owed.agent, owed.request::json
    FROM jsonb_to_recordset(given->'owed') owed (child_id text, agent text, request text)
    WHERE NOT EXISTS (SELECT FROM agent_sessions WHERE id = owed.child_id AND parent = s.key)
    ON CONFLICT (child_id) DO NOTHING;
END $$;

-- A message that is posted again, by a tool that runs again, is left as it is. One that a retry puts back keeps its place.
CREATE FUNCTION agent_effect_post_v1(INOUT s agent_sessions, given jsonb, attempt_id uuid) LANGUAGE plpgsql AS $$
DECLARE
    sent timestamptz := clock_timestamp();
    due timestamptz := coalesce((given->>'at')::timestamptz, sent + make_interval(secs => (given->>'after')::float));
    is_timer boolean := due IS NOT NULL;
    origin text := given->>'origin';
    counted record;
    needless boolean;
BEGIN
    PERFORM FROM agent_mail WHERE session = s.key AND id = given->>'id' AND origin <> 'retry';
    IF FOUND THEN RETURN; END IF;
    PERFORM agent_heard_v1(s.key, given->>'mode' <> 'append', true) WHERE origin = 'caller' AND NOT is_timer;
    UPDATE agent_mail SET body = NULL, context = NULL, metadata = NULL
    WHERE session = s.key AND body IS NOT NULL AND name = given->>'name';

    SELECT count(*) AS messages, count(*) FILTER (WHERE timer AND due_at > sent) AS timers,
        max(due_at) FILTER (WHERE NOT timer) AS latest, bool_or(from_caller AND NOT timer) AS unread
    INTO counted FROM agent_mail WHERE session = s.key AND body IS NOT NULL;
    -- To a tool, a message that its model has not read yet has arrived since. An ended companion wakes for nothing.
    needless := origin = 'tool' AND ((given->>'unlessMessage')::boolean AND counted.unread
        OR (SELECT dismissed FROM agent_sessions WHERE key = s.key));
    IF counted.messages >= (given->>'maxMessages')::integer THEN RAISE SQLSTATE 'HX001' USING MESSAGE = 'the mailbox is full'; END IF;
    IF due > sent AND counted.timers >= (given->>'maxTimers')::integer THEN RAISE SQLSTATE 'HX002' USING MESSAGE = 'too many timers'; END IF;

    INSERT INTO agent_mail (session, id, sent_at, due_at, attempt, timer, unless_message, held, from_caller, call_id,
        mode, role, name, idempotency_key, fingerprint, body, context, metadata)
    VALUES (s.key, given->>'id', sent, greatest(due, sent, counted.latest), attempt_id, is_timer,
        (given->>'unlessMessage')::boolean, origin = 'tool' AND s.stop IS NOT NULL AND coalesce(due <= sent, true),
        origin = 'caller', given->>'call', given->>'mode', given->>'role', given->>'name', given->>'key',
        given->>'fingerprint', CASE WHEN needless IS NOT TRUE THEN (given->>'body')::json END,
        (given->>'context')::jsonb, (given->>'metadata')::jsonb)
    ON CONFLICT (session, id) DO UPDATE SET body = excluded.body, run_id = NULL;
    PERFORM agent_note_mail_v1(s.key), agent_require_format_2_v1(s.key);
END $$;

CREATE FUNCTION agent_effect_withdraw_v1(INOUT s agent_sessions, given jsonb, attempt_id uuid) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE agent_mail SET body = NULL, context = NULL, metadata = NULL, withdrawal = attempt_id
    WHERE session = s.key AND body IS NOT NULL AND (id = given->>'id' OR name = given->>'name');
    IF FOUND THEN PERFORM agent_note_mail_v1(s.key); END IF;
END $$;

-- These calls have failed after all, so what they sent is forgotten. If one runs again, it can send that anew.
CREATE FUNCTION agent_effect_unsend_v1(INOUT s agent_sessions, call_ids jsonb) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM agent_mail
    WHERE session = s.key AND body IS NOT NULL AND call_id = ANY (ARRAY(SELECT jsonb_array_elements_text(call_ids)));
    IF FOUND THEN PERFORM agent_note_mail_v1(s.key); END IF;
END $$;

-- The same commit appends these messages.
CREATE FUNCTION agent_effect_read_v1(INOUT s agent_sessions, message_ids jsonb) LANGUAGE plpgsql AS $$
DECLARE
    message_id text;
    mail record;
BEGIN
    FOR message_id IN SELECT jsonb_array_elements_text(message_ids) LOOP
        SELECT context, metadata INTO STRICT mail FROM agent_mail WHERE session = s.key AND id = message_id AND body IS NOT NULL;
        UPDATE agent_sessions SET context = mail.context WHERE key = s.key AND context <> mail.context;
        UPDATE agent_sessions SET metadata = metadata || mail.metadata WHERE key = s.key AND mail.metadata IS NOT NULL;
        UPDATE agent_mail SET body = NULL, context = NULL, metadata = NULL, run_id = s.run_id
        WHERE session = s.key AND id = message_id;
    END LOOP;
    PERFORM agent_note_mail_v1(s.key), agent_require_format_2_v1(s.key);
END $$;

-- Applies c->'effects' in order. It runs under its caller's settings.
CREATE FUNCTION agent_apply_v1(INOUT s agent_sessions, c jsonb, messages text, new_state jsonb) LANGUAGE plpgsql AS $$
DECLARE
    attempt uuid := c->>'attempt';
    effect text;
    given jsonb;
BEGIN
    FOR effect, given IN SELECT key, value FROM jsonb_array_elements(c->'effects') item (one), jsonb_each(one) LOOP
        CASE effect
            WHEN 'append' THEN s := agent_effect_append_v1(s, given, messages);
            WHEN 'start' THEN s := agent_effect_start_v1(s, given, attempt);
            WHEN 'unstage' THEN s := agent_effect_unstage_v1(s, given);
            WHEN 'state' THEN s := agent_effect_state_v1(s, new_state);
            WHEN 'open' THEN s := agent_effect_open_v1(s, given);
            WHEN 'end' THEN s := agent_effect_end_v1(s, given);
            WHEN 'attributes' THEN s := agent_effect_attributes_v1(s, given);
            WHEN 'ask' THEN s := agent_effect_ask_v1(s, given);
            WHEN 'answer' THEN s := agent_effect_answer_v1(s, given);
            WHEN 'close' THEN s := agent_effect_close_v1(s, given);
            WHEN 'rebase' THEN s := agent_effect_rebase_v1(s, given);
            WHEN 'rewind' THEN s := agent_effect_rewind_v1(s, given);
            WHEN 'copy' THEN s := agent_effect_copy_v1(s, given);
            WHEN 'reindex' THEN s := agent_effect_reindex_v1(s, given);
            WHEN 'stopChildren' THEN s := agent_effect_stop_children_v1(s, given);
            WHEN 'post' THEN s := agent_effect_post_v1(s, given, attempt);
            WHEN 'withdraw' THEN s := agent_effect_withdraw_v1(s, given, attempt);
            WHEN 'unsend' THEN s := agent_effect_unsend_v1(s, given);
            WHEN 'read' THEN s := agent_effect_read_v1(s, given);
            ELSE RAISE feature_not_supported USING MESSAGE = format('there is no effect %L', effect);
        END CASE;
    END LOOP;
END $$;

-- Posts mail to a session whatever it is doing. Returns its key, or 'stale' if it is gone or has the mail's key.
-- The word 'mail' follows the key if the session is idle and some is due.
CREATE FUNCTION agent_post_v1(c jsonb) RETURNS text
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off AS $$
DECLARE
    s agent_sessions;
BEGIN
    PERFORM set_config('lock_timeout', c->>'patience', true);
    SELECT key, stop INTO s.key, s.stop FROM agent_sessions WHERE key = (c->>'session')::bigint FOR NO KEY UPDATE;
    -- A read-back voids under this same lock, so the first check cannot miss it.
    IF NOT FOUND OR EXISTS (SELECT FROM agent_checkpoints WHERE id = (c->>'attempt')::uuid)
        OR EXISTS (SELECT FROM agent_mail WHERE session = s.key AND idempotency_key = c->>'key') THEN RETURN 'stale'; END IF;
    s := agent_apply_v1(s, c, NULL, NULL);
    PERFORM FROM agent_sessions
    WHERE key = s.key AND mail_due_at <= clock_timestamp() AND status IN ('completed', 'failed', 'interrupted');
    RETURN s.key || CASE WHEN FOUND THEN ' mail' ELSE '' END;
END $$;

-- Locks the other sessions' rows that a commit depends on, and says why it may not go ahead, or NULL.
CREATE FUNCTION agent_precondition_v1(c jsonb) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF c ? 'parent' THEN
        PERFORM FROM agent_sessions
        WHERE key = (c->'parent'->>'key')::bigint AND run_id = (c->'parent'->>'run')::uuid
            AND epoch = (c->'parent'->>'epoch')::integer AND owner IS NOT NULL AND stop IS NULL
        FOR SHARE;
        IF NOT FOUND THEN RETURN 'stopped'; END IF;
    END IF;
    IF c ? 'source' THEN
        PERFORM FROM agent_checkpoints
        WHERE session = (c->'source'->>'key')::bigint AND version = (c->'source'->>'version')::bigint AND NOT retired
        FOR SHARE;
        IF NOT FOUND THEN RETURN 'stale'; END IF;
    END IF;
    RETURN NULL;
END $$;

-- Whether a locked session's mailbox is as a commit's planner saw it: these messages still wait or, if the list
-- is empty, none is due. Mail moves no version, so the pin on that does not tell. A turn that only mail asks for
-- also needs a message that no stop has held.
CREATE FUNCTION agent_mailbox_is_v1(session_key bigint, message_ids jsonb, unheld boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF unheld AND NOT EXISTS (SELECT FROM agent_mail
        WHERE session = session_key AND body IS NOT NULL AND NOT held AND mode <> 'append' AND due_at <= clock_timestamp())
    THEN RETURN false; END IF;
    IF message_ids = '[]' THEN
        RETURN NOT EXISTS (SELECT FROM agent_mail WHERE session = session_key AND body IS NOT NULL AND due_at <= clock_timestamp());
    END IF;
    RETURN jsonb_array_length(message_ids) = (SELECT count(*) FROM agent_mail
        WHERE session = session_key AND body IS NOT NULL AND id = ANY (ARRAY(SELECT jsonb_array_elements_text(message_ids))));
END $$;

-- The one commit. It locks or creates the session, stores the chunks, applies c->'effects' in order, and writes
-- the checkpoint. It waits for a lock for c->'patience'. Returns a refusal, or the session's key.
-- The word 'mail' follows the key if some is due that does not wait for the turn's end.
CREATE FUNCTION agent_commit_v2(c jsonb, messages text, chunks text, changes jsonb, new_state jsonb)
RETURNS text LANGUAGE plpgsql
SET search_path FROM CURRENT SET lock_timeout = '5s' SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    s agent_sessions;
    attempt uuid := c->>'attempt';
    patience text := set_config('lock_timeout', coalesce(c->>'patience', '5s'), true);
    refusal text := CASE WHEN c ?| '{parent,source}' THEN agent_precondition_v1(c) END;
    active_run uuid;
BEGIN
    IF refusal IS NOT NULL THEN RETURN refusal; END IF;
    IF c ? 'unusedKey' THEN  -- A repeat need not wait for the lock. A key that is used meanwhile moves the version.
        PERFORM FROM agent_runs WHERE session = (c->>'session')::bigint AND idempotency_key = c->>'unusedKey';
        IF FOUND THEN RETURN 'stale'; END IF;
    END IF;
    IF c ? 'create' THEN
        INSERT INTO agent_sessions
            (id, agent, tenant_id, user_id, parent, depth, companion, delegated, run_id, status, indexed_version, format)
        SELECT n.id, n.agent, n.tenant_id, n.user_id, n.parent, n.depth, n.companion, n.delegated, n.run_id, 'queued', 0,
            CASE WHEN n.tenant_id IS NULL THEN 1 ELSE 2 END
        FROM jsonb_populate_record(NULL::agent_sessions, c->'create') n
        ON CONFLICT (id) DO NOTHING RETURNING * INTO s;
        IF NOT FOUND THEN RETURN 'stale'; END IF;
    ELSE
        SELECT * INTO s FROM agent_sessions WHERE key = (c->>'session')::bigint FOR NO KEY UPDATE;
    END IF;
    s.context := NULL;  -- These two may be large, and the row is about to be passed around.
    s.metadata := NULL;
    refusal := CASE WHEN NOT c ? 'create' THEN agent_refusal_v1(s, c) END;
    IF refusal IS NOT NULL THEN RETURN refusal; END IF;
    IF c ? 'mailbox' AND NOT c ? 'create' AND NOT agent_mailbox_is_v1(s.key, c->'mailbox', c ? 'unheld') THEN RETURN 'mailbox'; END IF;

    s.version := s.version + 1;
    s.due_at := coalesce(s.due_at, s.guarded_due_at);
    IF s.owner IS NOT NULL THEN
        active_run := s.run_id;
        s.stream_head := agent_lock_stream_v1(s.key, s.run_id, s.stream_head);
    END IF;
    s.stream_head := agent_append_chunks_v2(s.key, s.stream_head, (c->>'first')::bigint, chunks, (c->>'excerpt')::integer[]);
    s := agent_apply_v1(s, c, messages, new_state);

    IF s.status = 'paused' THEN
        SELECT min(CASE WHEN EXISTS (SELECT FROM agent_signals WHERE key = signal_key) THEN now() ELSE expires_at END)
        INTO s.due_at FROM agent_pending WHERE session = s.key AND listed AND NOT settled AND answer IS NULL;
    END IF;
    INSERT INTO agent_checkpoints (id, session, version, stream_head, run_id, message_count, step, kind, changes)
    VALUES (attempt, s.key, s.version, s.stream_head, s.run_id, s.message_count, (c->>'step')::integer,
        c->>'kind', changes);
    IF s.run_id = active_run AND s.status = 'active' THEN
        -- The run goes on. Naming its columns anyway would make Postgres compile each of their triggers' conditions.
        UPDATE agent_sessions SET version = s.version, stream_head = s.stream_head, updated_at = now(),
            claims = 0, message_count = s.message_count, usage = s.usage, more_usage = s.more_usage,
            progress = (c->>'progress')::json, more_progress = (c->>'moreProgress')::json,
            indexed_version = CASE WHEN s.indexed_version = version THEN s.version END
        WHERE key = s.key RETURNING mail_due_at INTO s.mail_due_at;
    ELSE
        UPDATE agent_sessions SET version = s.version, stream_head = s.stream_head, updated_at = now(),
            claims = 0, message_count = s.message_count, usage = s.usage, more_usage = s.more_usage,
            progress = (c->>'progress')::json, more_progress = (c->>'moreProgress')::json,
            indexed_version = CASE WHEN s.indexed_version = version THEN s.version END,
            due_at = s.due_at, run_id = s.run_id, owner = s.owner, epoch = s.epoch, dispatched = s.dispatched,
            status = s.status, stop = s.stop
        WHERE key = s.key RETURNING mail_due_at INTO s.mail_due_at;
    END IF;
    IF s.mail_due_at <= clock_timestamp() THEN
        PERFORM FROM agent_mail WHERE session = s.key AND body IS NOT NULL AND due_at <= clock_timestamp() AND mode <> 'queue';
        IF FOUND THEN RETURN s.key || ' mail'; END IF;
    END IF;
    RETURN s.key;
END $$;
