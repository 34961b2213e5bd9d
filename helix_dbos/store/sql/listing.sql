-- Each list has a `page_key`, which is its cursor. These statements are never prepared, so Postgres drops the
-- condition of a filter that is NULL before it plans them.

-- name: session_key
(SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s)

-- name: contains
-- Stands in for `containing`, once for each KIND that is filtered on. Postgres would not plan it as a join if it
-- were written like the other filters.
AND s.key IN (SELECT session FROM {schema}.agent_filters WHERE kind = 'KIND' AND value @> %(KIND)s::jsonb)

-- name: session_filters
(%(id)s::text IS NULL OR s.id = %(id)s)
    AND (%(tenant_id)s::text IS NULL OR s.tenant_id = %(tenant_id)s)
    AND (%(user_id)s::text IS NULL OR s.user_id = %(user_id)s)
    AND (%(agent)s::text IS NULL OR s.agent = %(agent)s)
    AND (%(status)s::text IS NULL OR s.status = %(status)s)
    {containing}

-- name: select_sessions
SELECT s.key AS page_key, s.id, s.agent, s.status, s.run_id::text, s.tenant_id, s.user_id,
    (SELECT id FROM {schema}.agent_sessions WHERE key = s.parent) AS parent_id,
    (SELECT name FROM {schema}.agent_facts WHERE s.format > 1 AND session = s.key AND kind = 'handoff'
        ORDER BY position DESC LIMIT 1) AS handed_to,
    CASE WHEN %(brief)s THEN '{}' ELSE s.metadata::text END AS metadata,
    CASE WHEN %(brief)s THEN '{}' ELSE s.context::text END AS context,
    s.usage, s.more_usage, s.message_count,
    to_json(s.created_at) AS created_at, to_json(s.updated_at) AS updated_at
FROM {schema}.agent_sessions s

-- name: session
{select_sessions} WHERE s.id = %(id)s;

-- name: is_listed
-- Root sessions, or one parent's children.
{session_filters} AND CASE WHEN %(parent)s::text IS NULL THEN s.parent IS NULL
    ELSE s.parent = (SELECT key FROM {schema}.agent_sessions WHERE id = %(parent)s) END

-- name: counts
SELECT s.status, count(*) AS sessions FROM {schema}.agent_sessions s WHERE {is_listed} GROUP BY s.status;

-- name: sessions
{select_sessions}
WHERE {is_listed} AND (%(cursor)s::bigint IS NULL OR s.key < %(cursor)s::bigint)
ORDER BY s.key DESC LIMIT %(limit)s;

-- name: pending
SELECT p.key AS page_key, s.id AS session_id, to_json(p)::text AS question
FROM {schema}.agent_pending p JOIN {schema}.agent_sessions s ON s.key = p.session
WHERE p.listed AND NOT p.settled AND p.answer IS NULL AND {session_filters}
    AND (%(kind)s::text IS NULL OR p.kind = %(kind)s)
    AND (%(cursor)s::bigint IS NULL OR p.key > %(cursor)s::bigint)
ORDER BY p.key LIMIT %(limit)s;

-- name: messages
-- Once the page has `bytes`, as Postgres stores them, the rows that follow come without their messages.
SELECT position AS page_key,
    CASE WHEN coalesce(sum(pg_column_size(body)) OVER earlier, 0) < %(bytes)s THEN to_json(m)::text END AS message
FROM {schema}.agent_messages m
WHERE session = {session_key} AND position > coalesce(%(cursor)s::bigint, -1)
WINDOW earlier AS (ORDER BY position ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
ORDER BY position LIMIT %(limit)s;

-- name: files
SELECT key AS page_key, format, name, size, media_type FROM {schema}.agent_files f
WHERE session = {session_key} AND digest IS NOT NULL AND key > coalesce(%(cursor)s::bigint, -1)
    AND NOT EXISTS (SELECT FROM {schema}.agent_files WHERE session = f.session AND name = f.name AND key > f.key)
ORDER BY key LIMIT %(limit)s;

-- name: mailbox
SELECT key AS page_key, format, role, mode, name, timer, unless_message, held, body::text,
    to_json(sent_at) AS sent_at, to_json(due_at) AS due_at
FROM {schema}.agent_mail WHERE session = {session_key} AND body IS NOT NULL AND key > coalesce(%(cursor)s::bigint, -1)
ORDER BY key LIMIT %(limit)s;

-- name: owed_results
SELECT o.key AS page_key, s.id, o.run_id::text, o.end_version, o.agent, o.status, o.attempts, o.error,
    o.due_at IS NULL AS parked, to_json(o.created_at) AS created_at
FROM {schema}.agent_results o JOIN {schema}.agent_sessions s ON s.key = o.session
WHERE {session_filters} AND (%(parked)s::boolean IS NULL OR o.due_at IS NULL)
    AND o.key > coalesce(%(cursor)s::bigint, -1)
ORDER BY o.key LIMIT %(limit)s;

-- name: checkpoints
SELECT version AS page_key, id::text, run_id::text, kind, step, message_count, changes::text, format,
    to_json(created_at) AS created_at
FROM {schema}.agent_checkpoints
WHERE session = {session_key} AND NOT retired AND version > coalesce(%(cursor)s::bigint, -1)
ORDER BY version LIMIT %(limit)s;

-- name: runs
SELECT r.start_version AS page_key, r.id::text, r.entry, coalesce(r.status, s.status) AS status, r.usage, r.more_usage,
    r.claims, r.start_sequence, r.end_sequence, r.outcome::text, r.format,
    to_json(r.started_at) AS started_at, to_json(r.ended_at) AS ended_at
FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session
WHERE r.session = {session_key} AND r.entry <> 'create' AND r.start_version > coalesce(%(cursor)s::bigint, -1)
ORDER BY r.start_version LIMIT %(limit)s;
