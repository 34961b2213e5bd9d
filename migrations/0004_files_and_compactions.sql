-- Files and compactions. A session that has either is in format 2, which keeps the first release away from it.

-- The bytes of attachments, of files and of large results. Only a session and its forks share a row.
CREATE TABLE agent_blobs (
    key     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    format  smallint NOT NULL DEFAULT 1,
    data    bytea NOT NULL
);

-- Which blobs a session has, by their SHA-256. The type and the name are those of the first use.
CREATE TABLE agent_contents (
    session     bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    blob        bigint NOT NULL REFERENCES agent_blobs,
    format      smallint NOT NULL DEFAULT 1,
    digest      text COLLATE "C" NOT NULL,
    label       json NOT NULL,  -- {"mediaType": ..., "filename": ...}
    PRIMARY KEY (session, digest)
);

CREATE INDEX agent_contents_by_blob ON agent_contents (blob);

-- Every write through ctx.files. A name's latest row counts, and the others are kept for forks and rewinds.
CREATE TABLE agent_files (
    key         bigint GENERATED ALWAYS AS IDENTITY,
    session     bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    size        bigint,
    position    integer NOT NULL,  -- Where the results of its step begin.
    format      smallint NOT NULL DEFAULT 1,
    call_id     text NOT NULL,
    name        text COLLATE "C" NOT NULL,
    media_type  text,
    digest      text COLLATE "C",  -- NULL if the file was deleted.
    PRIMARY KEY (session, key)
);

CREATE INDEX agent_files_by_name ON agent_files (session, name, key);

-- What a session's model is sent in place of its older messages. The latest row counts.
CREATE TABLE agent_compactions (
    session  bigint NOT NULL REFERENCES agent_sessions ON DELETE CASCADE,
    version  bigint NOT NULL,
    start    integer NOT NULL,  -- A run loads the history from here. It is at most `base`.
    base     integer NOT NULL,  -- The summary stands for the messages before this.
    cleared  integer NOT NULL,  -- The results from `base` up to this are left out.
    made_at  integer NOT NULL,  -- How many messages the history had.
    format   smallint NOT NULL DEFAULT 1,
    body     json NOT NULL,
    PRIMARY KEY (session, version)
);

-- A blob goes with its last use. The lock makes two sessions that are deleted at once see each other go.
CREATE FUNCTION agent_delete_blobs_v1() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
DECLARE
    freed bigint[] := ARRAY(SELECT blob FROM gone);
BEGIN
    IF freed = '{}' THEN RETURN NULL; END IF;
    PERFORM FROM agent_blobs WHERE key = ANY (freed) ORDER BY key FOR UPDATE;
    DELETE FROM agent_blobs b WHERE key = ANY (freed) AND NOT EXISTS (SELECT FROM agent_contents WHERE blob = b.key);
    RETURN NULL;
END $$;

CREATE TRIGGER agent_contents_deleted AFTER DELETE ON agent_contents REFERENCING OLD TABLE AS gone
    FOR EACH STATEMENT EXECUTE FUNCTION agent_delete_blobs_v1();

CREATE FUNCTION agent_effect_keep_v1(INOUT s agent_sessions, contents jsonb) LANGUAGE plpgsql AS $$
DECLARE
    given record;
BEGIN
    FOR given IN SELECT * FROM jsonb_to_recordset(contents) c (digest text, label text, data text) LOOP
        CONTINUE WHEN EXISTS (SELECT FROM agent_contents WHERE session = s.key AND digest = given.digest);
        WITH kept AS (INSERT INTO agent_blobs (data) VALUES (decode(given.data, 'base64')) RETURNING key)
        INSERT INTO agent_contents (session, blob, digest, label) SELECT s.key, key, given.digest, given.label::json FROM kept;
    END LOOP;
    UPDATE agent_sessions SET format = 2 WHERE key = s.key AND format < 2;
END $$;

CREATE FUNCTION agent_effect_file_v1(INOUT s agent_sessions, given jsonb) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO agent_files (session, position, call_id, name, media_type, size, digest)
    VALUES (s.key, s.message_count, given->>'call', given->>'name', given->>'mediaType', (given->>'size')::bigint, given->>'digest');
END $$;

CREATE FUNCTION agent_effect_unfile_v1(INOUT s agent_sessions, call_ids jsonb) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM agent_files WHERE session = s.key AND call_id = ANY (ARRAY(SELECT jsonb_array_elements_text(call_ids)));
END $$;

CREATE FUNCTION agent_effect_compact_v1(INOUT s agent_sessions, given jsonb) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO agent_compactions (session, version, start, base, cleared, made_at, body)
    SELECT s.key, s.version, c.start, c.base, c.cleared, s.message_count, c.body::json
    FROM jsonb_to_record(given) c (start integer, base integer, cleared integer, body text);
    UPDATE agent_sessions SET format = 2 WHERE key = s.key AND format < 2;
END $$;

CREATE FUNCTION agent_effect_use_v1(INOUT s agent_sessions, used jsonb) LANGUAGE plpgsql AS $$
BEGIN
    s.usage := ARRAY(SELECT s.usage[n] + (used->'usage'->>(n - 1))::bigint FROM generate_series(1, 4) n ORDER BY n);
    s.more_usage := agent_add_usage_v1(s.more_usage, used->'moreUsage');
END $$;

-- Gives a fork the files and compactions that its source had at a checkpoint, and a share in the bytes.
CREATE FUNCTION agent_effect_inherit_v1(INOUT s agent_sessions, source jsonb) LANGUAGE plpgsql AS $$
DECLARE
    origin bigint := source->>'key';
BEGIN
    INSERT INTO agent_files (session, position, call_id, name, media_type, size, digest)
    SELECT s.key, position, call_id, name, media_type, size, digest FROM agent_files
    WHERE session = origin AND position < (source->>'count')::integer ORDER BY key;
    INSERT INTO agent_contents (session, blob, digest, label)
    SELECT s.key, blob, digest, label FROM agent_contents WHERE session = origin AND digest = ANY (ARRAY(
        SELECT jsonb_array_elements_text(source->'digests') UNION SELECT digest FROM agent_files WHERE session = s.key))
    ORDER BY blob;
    INSERT INTO agent_compactions (session, version, start, base, cleared, made_at, body)
    SELECT s.key, version, start, base, cleared, made_at, body FROM agent_compactions
    WHERE session = origin AND version <= (source->>'version')::bigint;
END $$;

CREATE OR REPLACE FUNCTION agent_effect_rewind_v1(INOUT s agent_sessions, point jsonb) LANGUAGE plpgsql AS $$
BEGIN
    s.message_count := point->>'count';
    DELETE FROM agent_messages WHERE session = s.key AND position >= s.message_count;
    DELETE FROM agent_facts WHERE session = s.key AND position >= s.message_count;
    DELETE FROM agent_files WHERE session = s.key AND position > s.message_count;
    -- A compaction lasts for as long as all the messages that it is about.
    DELETE FROM agent_compactions WHERE session = s.key AND cleared > s.message_count;
    UPDATE agent_compactions SET made_at = s.message_count WHERE session = s.key AND made_at > s.message_count;
    UPDATE agent_checkpoints SET retired = true
    WHERE session = s.key AND version > (point->>'version')::bigint AND NOT retired;
END $$;

CREATE OR REPLACE FUNCTION agent_apply_v1(INOUT s agent_sessions, c jsonb, messages text, new_state jsonb) LANGUAGE plpgsql AS $$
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
            WHEN 'format2' THEN PERFORM agent_require_format_2_v1(s.key);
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
            WHEN 'keep' THEN s := agent_effect_keep_v1(s, given);
            WHEN 'file' THEN s := agent_effect_file_v1(s, given);
            WHEN 'unfile' THEN s := agent_effect_unfile_v1(s, given);
            WHEN 'compact' THEN s := agent_effect_compact_v1(s, given);
            WHEN 'use' THEN s := agent_effect_use_v1(s, given);
            WHEN 'inherit' THEN s := agent_effect_inherit_v1(s, given);
            ELSE RAISE feature_not_supported USING MESSAGE = format('there is no effect %L', effect);
        END CASE;
    END LOOP;
END $$;

-- Where the last `turns` turns before the position `before` begin. A hidden or an appended message begins no page.
-- This does without agent_facts, which the first release leaves behind, and without parsing a body, which may hold NUL.
-- It steps back by key, as Postgres would read and sort a whole history that it took for a short one.
CREATE FUNCTION agent_page_start_v1(session_key bigint, before bigint, turns integer) RETURNS integer
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (WITH RECURSIVE walk (place, passed) AS (
        SELECT before, 0
        UNION ALL SELECT place - 1, passed + coalesce((
            SELECT (role = 'user' AND strpos(body::text, '"helixHidden"') + strpos(body::text, '"helixAppended"') = 0)::integer
            FROM agent_messages WHERE session = session_key AND position = place - 1), 0)
        FROM walk WHERE place > 0 AND passed < turns
    ) SELECT min(place) FROM walk);
END $$;

-- Reads a session. It is a function so that a connection keeps its plan, which costs far more to make than to run.
-- `extent` says which messages to read: 'all', 'tail' for those that no summary stands for, 'none', 'page' for those
-- of the last `turns` turns, or 'turn' for those from the user's message `since` on. If there is no such message,
-- that is the current turn's.
CREATE FUNCTION agent_load_v1(session_id text, extent text, since text, turns integer, asked_key text, with_metadata boolean)
RETURNS TABLE (
    format smallint, row_format smallint, key bigint, agent text, tenant_id text, user_id text, parent bigint,
    depth smallint, companion text, delegated boolean, status text, version bigint, run_id text, epoch integer,
    owner text, stream_head bigint, mail_due boolean, message_count integer, base integer, compacted boolean,
    indexed boolean, context text, metadata text, state text, details text, committed_head bigint, handoffs text,
    changes text, messages text
) LANGUAGE plpgsql STABLE
SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
BEGIN
    IF NOT EXISTS (SELECT FROM agent_sessions WHERE id = session_id) THEN RETURN; END IF;
    RETURN QUERY
    SELECT s.format, greatest(t.format, r.format) AS row_format, s.key, s.agent, s.tenant_id, s.user_id, s.parent, s.depth,
        s.companion, s.delegated, s.status, s.version, s.run_id::text, s.epoch, s.owner::text, s.stream_head,
        EXISTS (SELECT FROM agent_mail WHERE session = s.key AND body IS NOT NULL AND due_at <= clock_timestamp()) AS mail_due,
        s.message_count, w.base, c.start IS NOT NULL AS compacted, s.indexed_version = s.version AS indexed,
        s.context::text, CASE WHEN with_metadata THEN s.metadata::text END AS metadata, t.state::text,
        json_build_object(
            'stop', s.stop, 'progress', s.progress, 'more_progress', s.more_progress, 'outcome', r.outcome,
            'staged', (SELECT json_agg(g) FROM (
                SELECT format, call_id, starts, result, writes::text, wave, final, wait
                FROM agent_staging WHERE session = s.key) g),
            'questions', (SELECT json_agg(p ORDER BY key) FROM agent_pending p WHERE session = s.key AND NOT settled),
            'asked', (SELECT json_agg(call_id) FROM agent_pending WHERE session = s.key),
            'repeated', (SELECT to_json(k) FROM (
                SELECT id AS run_id, start_sequence, fingerprint FROM agent_runs
                WHERE session = s.key AND idempotency_key = asked_key) k)
        )::text AS details,
        (SELECT stream_head FROM agent_checkpoints WHERE session = s.key AND version = s.version) AS committed_head,
        (SELECT string_agg(name COLLATE "default", ' ' ORDER BY position) FROM agent_facts
            WHERE s.format > 1 AND session = s.key AND kind = 'handoff' AND position < w.base) AS handoffs,
        (SELECT string_agg(changes::text, E'\n' ORDER BY version) FROM agent_checkpoints
            WHERE session = s.key AND version > greatest(t.version, coalesce(r.end_version, r.start_version))) AS changes,
        (SELECT json_agg(m ORDER BY position)::text FROM agent_messages m
            WHERE session = s.key AND position >= w.base) AS messages
    FROM agent_sessions s
    LEFT JOIN agent_states t ON t.session = s.key
    LEFT JOIN agent_runs r ON r.id = s.run_id
    LEFT JOIN LATERAL (SELECT start FROM agent_compactions WHERE session = s.key ORDER BY version DESC LIMIT 1) c ON true,
    LATERAL (SELECT CASE
        WHEN extent = 'none' THEN s.message_count
        WHEN extent = 'turn' AND s.indexed_version = s.version
            THEN coalesce(
                (SELECT position FROM agent_facts
                    WHERE session = s.key AND kind = 'turn' AND name = since LIMIT 1),
                (SELECT max(position) FROM agent_facts WHERE session = s.key AND kind = 'turn'), 0)
        WHEN extent = 'tail' AND c.start > 0 THEN least(c.start, s.message_count - 1)
        WHEN extent = 'page' THEN agent_page_start_v1(s.key, s.message_count, turns)
        ELSE 0 END AS base OFFSET 0) w
    WHERE s.id = session_id;
END $$;
