-- An entry may run these in the app's own transaction, through SQLAlchemy. That takes no :: after a parameter,
-- and its drivers decode JSON in different ways, so casts are spelled out and JSON is selected as text.

-- name: session
SELECT * FROM {schema}.agent_load_v1(
    CAST(%(id)s AS text), CAST(%(window)s AS text), CAST(%(since)s AS text), CAST(%(turns)s AS integer),
    CAST(%(idempotency_key)s AS text), CAST(%(metadata)s AS boolean));

-- name: earlier_page
-- Some turns, and the message at `before`, which follows them.
SELECT m.position, to_json(m)::text AS message
FROM (
    SELECT key, {schema}.agent_page_start_v1(key, least(CAST(%(before)s AS bigint), message_count), CAST(%(turns)s AS integer)) AS start
    FROM {schema}.agent_sessions WHERE id = %(id)s OFFSET 0) page, LATERAL (
    SELECT * FROM {schema}.agent_messages
    WHERE session = page.key AND position BETWEEN page.start AND CAST(%(before)s AS bigint) OFFSET 0) m
ORDER BY m.position;

-- name: run_endings
-- Each is found by its id alone, so that no plan goes through all of the session's runs.
SELECT r.id::text, coalesce(r.status, s.status) AS status, r.outcome::text, r.format
FROM {schema}.agent_sessions s, unnest(CAST(%(runs)s AS uuid[])) asked (id),
    LATERAL (SELECT * FROM {schema}.agent_runs WHERE id = asked.id LIMIT 1) r
WHERE s.id = %(id)s AND r.session = s.key;

-- name: revision
-- Mail and stops leave the version alone, so they are counted in beside it.
SELECT stop IS NOT NULL AS stopping, json_build_array(key, version, status, stop IS NOT NULL, ARRAY(
    SELECT m.key || ' ' || held FROM {schema}.agent_mail m
    WHERE session = s.key AND body IS NOT NULL AND NOT timer ORDER BY m.key))::text AS facts
FROM {schema}.agent_sessions s WHERE id = %(id)s;

-- name: chunks_after
SELECT first_sequence, body FROM {schema}.agent_chunks
WHERE session = %(key)s AND last_sequence > %(after)s ORDER BY last_sequence;

-- name: usage_since_commit
-- The chunks that may have counted usage since the last commit, and that commit's own record of it.
SELECT more_progress::text, ARRAY(
    SELECT line FROM {schema}.agent_chunks, string_to_table(body, E'\n') line
    WHERE session = s.key AND last_sequence > %(committed_head)s AND last_sequence <= %(head)s AND strpos(line, '"usage"') > 0) AS lines
FROM {schema}.agent_sessions s WHERE key = %(key)s;

-- name: damaged_session
-- Only what ending its run takes.
SELECT key, agent, status, version, run_id::text, epoch, owner::text, stream_head, message_count, stop,
    ARRAY(SELECT call_id FROM {schema}.agent_pending WHERE session = s.key AND NOT settled AND answer IS NULL)
        AS unanswered
FROM {schema}.agent_sessions s WHERE id = %(id)s;

-- name: keyed_session
-- Whether a keyed start must use its private id: it has done so before, or someone else has the public one.
SELECT EXISTS (SELECT FROM {schema}.agent_sessions WHERE id = %(private)s) OR EXISTS (
    SELECT FROM {schema}.agent_sessions s WHERE id = %(public)s AND NOT (
        agent = %(agent)s AND user_id IS NOT DISTINCT FROM CAST(%(user_id)s AS text)
        AND tenant_id IS NOT DISTINCT FROM CAST(%(tenant_id)s AS text)
        AND EXISTS (SELECT FROM {schema}.agent_runs WHERE session = s.key AND idempotency_key = %(key)s))) AS private;

-- name: live_checkpoints
SELECT id::text, kind, version, message_count, stream_head, step, changes::text, format
FROM {schema}.agent_checkpoints
WHERE session = CAST(%(key)s AS bigint) AND version <= CAST(%(version)s AS bigint) AND NOT retired
ORDER BY version;

-- name: facts
SELECT name FROM {schema}.agent_facts
WHERE session = %(key)s AND kind = %(kind)s AND name = ANY (%(names)s) AND position < %(before)s;

-- name: may_have_message
SELECT indexed_version IS DISTINCT FROM version
    OR EXISTS (SELECT FROM {schema}.agent_facts WHERE session = s.key AND kind = 'turn' AND name = ANY (%(names)s))
    OR EXISTS (SELECT FROM {schema}.agent_mail WHERE session = s.key AND id = ANY (%(names)s)) AS found
FROM {schema}.agent_sessions s WHERE id = %(id)s;

-- name: compaction
SELECT start, base, cleared, made_at, format, body::text FROM {schema}.agent_compactions
WHERE session = %(key)s ORDER BY version DESC LIMIT 1;

-- name: results_after_call
-- The tool messages of the step that made a call.
SELECT to_json(m)::text AS message FROM {schema}.agent_facts f, LATERAL (
    SELECT * FROM {schema}.agent_messages WHERE session = f.session AND position > f.position AND position < coalesce((
        SELECT position FROM {schema}.agent_messages WHERE session = f.session AND position > f.position AND role <> 'tool'
        ORDER BY position LIMIT 1), 2147483647)) m
WHERE f.session = %(key)s AND f.kind = 'call' AND f.name = %(call_id)s;
