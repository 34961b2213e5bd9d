-- Finding, exporting and erasing what belongs to a session, a user or a tenant. These statements are never prepared,
-- so Postgres drops the condition of an id that is NULL before it plans them.
--
-- Postgres cannot look inside `json` that holds a NUL anywhere, so the query `fields` reads a copy without any.

-- name: is_theirs
-- A row with the columns tenant_id and user_id. A user id with no tenant is not that of any tenant's user.
(%(tenant_id)s::text IS NULL OR tenant_id = %(tenant_id)s)
    AND (%(user_id)s::text IS NULL OR user_id = %(user_id)s AND (%(tenant_id)s::text IS NOT NULL OR tenant_id IS NULL))

-- name: is_their_session
(%(session_id)s::text IS NULL OR id = %(session_id)s) AND {is_theirs}

-- name: roots
-- A session that is named counts as a root, whether or not it has a parent.
SELECT key, id, (SELECT id FROM {schema}.agent_sessions WHERE key = s.parent) AS parent_id FROM {schema}.agent_sessions s
WHERE {is_their_session} AND (parent IS NULL OR %(session_id)s::text IS NOT NULL) AND key > %(after)s
ORDER BY key LIMIT %(limit)s;

-- name: with_trees
WITH RECURSIVE tree AS (
    SELECT key AS root, key, id, status FROM {schema}.agent_sessions WHERE key = ANY (%(roots)s::bigint[])
    UNION ALL SELECT tree.root, s.key, s.id, s.status FROM {schema}.agent_sessions s JOIN tree ON s.parent = tree.key
)

-- name: in_trees
session = ANY (ARRAY(SELECT key FROM tree))

-- name: fields
replace(stored::text, E'\\u0000', E'\\u0020')::json

-- name: request_is_theirs
-- `stored` is the request of a schedule or of a child's stop. It names one of `session_ids`, or the user or tenant.
EXISTS (
    SELECT FROM (SELECT {fields} AS asked) parsed,
        LATERAL (SELECT asked->>'tenantId' AS tenant_id, asked->>'userId' AS user_id) owner
    WHERE asked->>'sessionId' = ANY (%(session_ids)s::text[]) OR %(session_id)s::text IS NULL AND {is_theirs})

-- name: signals_waited_for
-- A call that found its signal already there was never pending. Its result has a digest of the key.
SELECT signal_key FROM {schema}.agent_pending WHERE {in_trees} AND signal_key IS NOT NULL
UNION SELECT {fields}->>'key' FROM {schema}.agent_staging, LATERAL (SELECT wait AS stored) w WHERE {in_trees}
UNION SELECT g.key FROM (
    SELECT body AS stored FROM {schema}.agent_messages WHERE {in_trees} AND role = 'tool'
    UNION ALL SELECT result FROM {schema}.agent_staging WHERE {in_trees}
) results JOIN {schema}.agent_signals g
    ON left(encode(sha256(convert_to(g.key, 'UTF8')), 'hex'), 32) = {fields}->'metadata'->>'helixSignal'
WHERE strpos(stored::text, '"helixSignal"') > 0

-- name: export_tree
-- One statement, and so one snapshot. Each `jsonb` value is selected as text, which the codec has to decode.
-- Bytes come in slices, because a connection's buffer grows to its largest row and never shrinks.
{with_trees}
SELECT key AS session, 'session' AS kind, 0::bigint AS place, NULL::bytea AS data, to_json(r)::text AS fields FROM (
    SELECT key, parent, id, (SELECT id FROM {schema}.agent_sessions WHERE key = s.parent) AS parent_id, agent, status,
        tenant_id, user_id, companion, usage, more_usage, created_at, updated_at, stop, format,
        context::text, metadata::text
    FROM {schema}.agent_sessions s WHERE key = ANY (ARRAY(SELECT key FROM tree))) r
UNION ALL SELECT session, 'state', 0, NULL, json_build_object('version', version, 'state', state::text, 'format', format)::text
    FROM {schema}.agent_states WHERE {in_trees}
UNION ALL SELECT session, 'message', position, NULL, to_json(r)::text FROM {schema}.agent_messages r WHERE {in_trees}
UNION ALL SELECT session, 'checkpoint', version, NULL, to_json(r)::text FROM (
    SELECT session, id, version, run_id, kind, step, message_count, retired, created_at, format, changes::text
    FROM {schema}.agent_checkpoints WHERE {in_trees}) r
UNION ALL SELECT session, 'run', start_version, NULL, to_json(r)::text FROM {schema}.agent_runs r WHERE {in_trees}
UNION ALL SELECT session, 'staged', wave, NULL, to_json(r)::text FROM (
    SELECT session, wave, call_id, starts, result, wait, format, writes::text FROM {schema}.agent_staging WHERE {in_trees}) r
UNION ALL SELECT session, 'pending', key, NULL, to_json(r)::text FROM {schema}.agent_pending r WHERE {in_trees}
UNION ALL SELECT session, 'mail', key, NULL, to_json(r)::text FROM (
    SELECT session, key, id, role, mode, name, idempotency_key, timer, unless_message, held, sent_at, due_at, run_id,
        body, format, context::text, metadata::text
    FROM {schema}.agent_mail WHERE {in_trees}) r
UNION ALL SELECT session, 'result', key, NULL, to_json(r)::text FROM (
    SELECT session, key, run_id, status, attempts, error, created_at, due_at, outcome, reply, format, state::text, context::text
    FROM {schema}.agent_results WHERE {in_trees}) r
UNION ALL SELECT session, 'compaction', version, NULL, to_json(r)::text FROM {schema}.agent_compactions r WHERE {in_trees}
UNION ALL SELECT session, 'file', key, NULL, to_json(r)::text FROM {schema}.agent_files r WHERE {in_trees}
UNION ALL SELECT session, 'chunks', last_sequence, NULL, to_json(r)::text FROM {schema}.agent_chunks r WHERE {in_trees}
UNION ALL SELECT session, 'slice', place, substring(data FROM place FOR 131072), label FROM (
    SELECT session, json_build_object('digest', digest, 'label', label, 'format', greatest(b.format, c.format))::text AS label,
        b.data || ''::bytea AS data
    FROM {schema}.agent_contents c JOIN {schema}.agent_blobs b ON b.key = c.blob WHERE {in_trees} OFFSET 0
    ) whole, generate_series(1, greatest(length(data), 1), 131072) place
UNION ALL SELECT (%(roots)s::bigint[])[1], 'signal', 0, NULL, to_json(r)::text FROM {schema}.agent_signals r
    WHERE key = ANY (ARRAY({signals_waited_for}))
UNION ALL SELECT (%(roots)s::bigint[])[1], 'schedule', key, NULL, to_json(r)::text
    FROM {schema}.agent_schedules r, LATERAL (SELECT request AS stored) asked
    WHERE {fields}->>'sessionId' IN (SELECT id FROM tree);

-- name: export_schedules
-- One that names a session which exists is exported with that session, if that is the subject's.
SELECT to_json(r)::text AS fields FROM {schema}.agent_schedules r, LATERAL (SELECT request AS stored) asked
WHERE {request_is_theirs} AND NOT EXISTS (
    SELECT FROM {schema}.agent_sessions WHERE id = {fields}->>'sessionId' AND {is_their_session})
ORDER BY key;

-- name: export_child_stops
SELECT stored::text AS request FROM {schema}.agent_child_stops, LATERAL (SELECT request AS stored) asked
WHERE {request_is_theirs} ORDER BY created_at;

-- name: export_spend
SELECT to_char(at AT TIME ZONE 'UTC', 'YYYY-MM-DD') AS day, agent, model, count(*) AS requests,
    sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens, sum(cost) AS cost
FROM {schema}.agent_ledger WHERE {is_theirs} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3;

-- name: members
{with_trees}
SELECT root, id, status, (
    SELECT json_object_agg(r.id, CASE WHEN r.status IS NULL THEN s.epoch ELSE r.epochs END)
    FROM {schema}.agent_runs r, (SELECT epoch FROM {schema}.agent_sessions WHERE key = tree.key) s WHERE r.session = tree.key
) AS epochs FROM tree;

-- name: delete_tree
-- With `epochs`, the tree stays if its runs have had more than so many. It then has a workflow that was not deleted.
{with_trees}
DELETE FROM {schema}.agent_sessions
WHERE key = (SELECT {schema}.agent_lock_tree_v1((%(roots)s::bigint[])[1], %(patience)s))
    AND (%(epochs)s::bigint IS NULL OR %(epochs)s >= (
        SELECT coalesce(sum(CASE WHEN r.status IS NULL THEN s.epoch ELSE r.epochs END), 0)
        FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session WHERE {in_trees}))
RETURNING key;

-- name: delete_signals
{with_trees}
DELETE FROM {schema}.agent_signals WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_signals g WHERE key = ANY (ARRAY({signals_waited_for})) AND NOT EXISTS (
        SELECT FROM {schema}.agent_pending p WHERE signal_key = g.key AND NOT {in_trees}
            AND NOT EXISTS (SELECT FROM {schema}.agent_sessions WHERE key = p.session AND {is_their_session}))
    ORDER BY key FOR UPDATE));

-- name: delete_schedules
DELETE FROM {schema}.agent_schedules WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_schedules r
    WHERE EXISTS (SELECT FROM (SELECT request AS stored) asked WHERE {request_is_theirs}) ORDER BY key FOR UPDATE));

-- name: clear_schedules
-- Of a schedule that is now someone else's, or whose last tick began one of these sessions.
UPDATE {schema}.agent_schedules
SET taken_request = CASE WHEN taken_request IS NOT NULL THEN request END, last_session = NULL, last_message = NULL
WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_schedules WHERE last_session = ANY (%(session_ids)s::text[]) OR taken_request IS NOT NULL
        AND EXISTS (SELECT FROM (SELECT taken_request AS stored) asked WHERE {request_is_theirs})
    ORDER BY key FOR UPDATE));

-- name: delete_child_stops
DELETE FROM {schema}.agent_child_stops WHERE child_id = ANY (ARRAY(
    SELECT child_id FROM {schema}.agent_child_stops
    WHERE EXISTS (SELECT FROM (SELECT request AS stored) asked WHERE {request_is_theirs}) ORDER BY child_id FOR UPDATE))
RETURNING child_id;

-- name: clear_ledger
-- In a fixed order, so that two callers cannot deadlock.
WITH cleared AS (
    UPDATE {schema}.agent_ledger
    SET user_id = NULL, tenant_id = CASE WHEN %(user_id)s::text IS NOT NULL THEN tenant_id END
    WHERE id = ANY (ARRAY(SELECT id FROM {schema}.agent_ledger WHERE {is_theirs} ORDER BY at, id LIMIT %(limit)s FOR UPDATE))
    RETURNING 1
)
SELECT count(*) AS cleared FROM cleared;
