-- An entry may run these in the app's own transaction, through SQLAlchemy. That takes no :: after a parameter,
-- and its drivers decode JSON in different ways, so casts are spelled out and JSON is selected as text.

-- name: page_start
-- Where the last `turns` turns before the position `before` begin. A hidden or an appended message begins no page.
-- This does without agent_facts, which the first release leaves behind, and without parsing a body, which may hold NUL.
-- It steps back by key, as Postgres would read and sort a whole history that it took for a short one.
(WITH RECURSIVE walk (place, turns) AS (
    SELECT least(CAST(%(before)s AS bigint), s.message_count), 0
    UNION ALL SELECT place - 1, turns + coalesce((
        SELECT CAST(role = 'user' AND strpos(body::text, '"helixHidden"') + strpos(body::text, '"helixAppended"') = 0 AS integer)
        FROM {schema}.agent_messages WHERE session = s.key AND position = place - 1), 0)
    FROM walk WHERE place > 0 AND turns < CAST(%(turns)s AS integer)
) SELECT CAST(min(place) AS integer) FROM walk)

-- name: session
-- `window` says which messages to read: 'all', 'tail' for those that no summary stands for, 'none', or 'turn' for
-- those from the user's message `since` on. If there is no such message, that is the current turn's.
-- 'page' is for those of the last `turns` turns.
SELECT s.format, greatest(t.format, r.format) AS row_format, s.key, s.agent, s.tenant_id, s.user_id, s.parent, s.depth,
    s.companion, s.delegated, s.status, s.version, s.run_id::text, s.epoch, s.owner::text, s.stream_head,
    EXISTS (SELECT FROM {schema}.agent_mail WHERE session = s.key AND body IS NOT NULL AND due_at <= clock_timestamp()) AS mail_due,
    s.message_count, w.base, c.start IS NOT NULL AS compacted, s.indexed_version = s.version AS indexed,
    s.context::text, CASE WHEN CAST(%(metadata)s AS boolean) THEN s.metadata::text END AS metadata, t.state::text,
    json_build_object(
        'stop', s.stop, 'progress', s.progress, 'more_progress', s.more_progress, 'outcome', r.outcome,
        'staged', (SELECT json_agg(g) FROM (
            SELECT format, call_id, starts, result, writes::text, wave, final, wait
            FROM {schema}.agent_staging WHERE session = s.key) g),
        'questions', (SELECT json_agg(p ORDER BY key) FROM {schema}.agent_pending p WHERE session = s.key AND NOT settled),
        'asked', (SELECT json_agg(call_id) FROM {schema}.agent_pending WHERE session = s.key),
        'repeated', (SELECT to_json(k) FROM (
            SELECT id AS run_id, start_sequence, fingerprint FROM {schema}.agent_runs
            WHERE session = s.key AND idempotency_key = CAST(%(idempotency_key)s AS text)) k)
    )::text AS details,
    (SELECT stream_head FROM {schema}.agent_checkpoints WHERE session = s.key AND version = s.version) AS committed_head,
    (SELECT string_agg(name, ' ' ORDER BY position) FROM {schema}.agent_facts
        WHERE s.format > 1 AND session = s.key AND kind = 'handoff' AND position < w.base) AS handoffs,
    (SELECT string_agg(changes::text, E'\n' ORDER BY version) FROM {schema}.agent_checkpoints
        WHERE session = s.key AND version > greatest(t.version, coalesce(r.end_version, r.start_version))) AS changes,
    (SELECT json_agg(m ORDER BY position)::text FROM {schema}.agent_messages m
        WHERE session = s.key AND position >= w.base) AS messages
FROM {schema}.agent_sessions s
LEFT JOIN {schema}.agent_states t ON t.session = s.key
LEFT JOIN {schema}.agent_runs r ON r.id = s.run_id
LEFT JOIN LATERAL (SELECT start FROM {schema}.agent_compactions WHERE session = s.key ORDER BY version DESC LIMIT 1) c ON true,
LATERAL (SELECT CASE
    WHEN CAST(%(window)s AS text) = 'none' THEN s.message_count
    WHEN CAST(%(window)s AS text) = 'turn' AND s.indexed_version = s.version
        THEN coalesce(
            (SELECT position FROM {schema}.agent_facts
                WHERE session = s.key AND kind = 'turn' AND name = CAST(%(since)s AS text) LIMIT 1),
            (SELECT max(position) FROM {schema}.agent_facts WHERE session = s.key AND kind = 'turn'), 0)
    WHEN CAST(%(window)s AS text) = 'tail' AND c.start > 0 THEN least(c.start, s.message_count - 1)
    WHEN CAST(%(window)s AS text) = 'page' THEN {page_start}
    ELSE 0 END AS base OFFSET 0) w
WHERE s.id = %(id)s;

-- name: earlier_page
-- Some turns, and the message at `before`, which follows them.
SELECT m.position, to_json(m)::text AS message
FROM (SELECT key, {page_start} AS start FROM {schema}.agent_sessions s WHERE id = %(id)s OFFSET 0) page, LATERAL (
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

-- name: may_have_turn
SELECT indexed_version IS DISTINCT FROM version OR EXISTS (
    SELECT FROM {schema}.agent_facts WHERE session = s.key AND kind = 'turn' AND name = ANY (%(names)s)) AS found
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
