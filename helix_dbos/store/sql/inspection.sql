-- What the inspector reads. A history is read a page at a time, and the overview's counts have a limit.

-- name: standing
-- `stamp` changes whenever the session's timeline, state or questions do.
-- A fork keeps the run ids of the checkpoints that it copied, and those lead to its source.
SELECT concat_ws(':', s.key, s.version, s.epoch, s.status,
        (SELECT count(result) FROM {schema}.agent_staging WHERE session = s.key)) AS stamp,
    s.version, s.delegated, s.companion, s.stop IS NOT NULL AS stopping, first_run.entry = 'fork' AS forked,
    (SELECT source.id FROM {schema}.agent_sessions source WHERE first_run.entry = 'fork' AND source.key = (
        SELECT session FROM {schema}.agent_runs WHERE id = (
            SELECT run_id FROM {schema}.agent_checkpoints WHERE session = s.key AND version < first_run.start_version
            ORDER BY version DESC LIMIT 1))) AS source_id,
    ARRAY(SELECT name FROM {schema}.agent_facts WHERE session = s.key AND kind = 'handoff'
        ORDER BY position DESC LIMIT %(handoffs)s) AS handoffs
FROM {schema}.agent_sessions s
LEFT JOIN LATERAL (
    SELECT entry, start_version FROM {schema}.agent_runs WHERE session = s.key ORDER BY start_version LIMIT 1) first_run ON true
WHERE s.id = %(id)s;

-- name: history_page
-- The newest live checkpoints up to version `through`, with what they committed. `floor` is the checkpoint just
-- before the page. That is `after` if the page reaches it, and otherwise the page ends at `commits` or `messages`.
-- It is one statement, so that a rewind cannot come between its parts.
WITH s AS (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s),
newest AS (
    SELECT id, version, kind, message_count, row_number() OVER (ORDER BY version DESC) AS place FROM (
        SELECT id, version, kind, message_count FROM {schema}.agent_checkpoints
        WHERE session = (SELECT key FROM s) AND NOT retired AND version <= %(through)s
        ORDER BY version DESC LIMIT %(commits)s + 1) k
), top AS (SELECT version, message_count FROM newest WHERE place = 1),
floor AS (
    SELECT id, version, message_count FROM newest
    WHERE id::text = %(after)s OR place > %(commits)s OR message_count <= (SELECT message_count FROM top) - %(messages)s
    ORDER BY place LIMIT 1
), bounds AS (
    SELECT (SELECT key FROM s) AS key,
        coalesce((SELECT version FROM floor), -1) AS after_version,
        coalesce((SELECT message_count FROM floor), 0) AS first_position,
        coalesce((SELECT message_count FROM top), 0) AS end_position
)
SELECT (SELECT id::text FROM floor) AS floor_id, b.after_version, b.first_position,
    (SELECT json_agg(k ORDER BY version)::text FROM (
        SELECT id, version, run_id, kind, step, message_count, changes::text, format, created_at,
            (SELECT json_build_object('base', base, 'cleared', cleared, 'body', body) FROM {schema}.agent_compactions
                WHERE kind = 'compact' AND session = b.key AND version = c.version) AS compaction
        FROM {schema}.agent_checkpoints c
        WHERE id = ANY (ARRAY(SELECT id FROM newest WHERE version > b.after_version))) k) AS checkpoints,
    (SELECT json_agg(m ORDER BY position)::text FROM {schema}.agent_messages m
        WHERE session = b.key AND position >= b.first_position AND position < b.end_position) AS messages,
    -- The run that was going on at the floor may end within the page.
    (SELECT json_agg(r ORDER BY start_version)::text FROM (
        SELECT id, entry, status, usage, more_usage, claims, outcome, format, start_version, end_version, started_at, ended_at
        FROM {schema}.agent_runs WHERE session = b.key AND entry <> 'create' AND start_version <= %(through)s
            AND start_version >= coalesce((
                SELECT start_version FROM {schema}.agent_runs WHERE session = b.key AND start_version <= b.after_version
                ORDER BY start_version DESC LIMIT 1), 0)) r) AS runs
FROM bounds b WHERE b.key IS NOT NULL;

-- name: latest_summary
SELECT base, cleared, body::text FROM {schema}.agent_compactions
WHERE session = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s) ORDER BY version DESC LIMIT 1;

-- name: questions
-- What these calls, or their sub-agents, have put to someone.
SELECT to_json(p)::text AS question, settled FROM {schema}.agent_pending p
WHERE session = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s)
    AND (call_id = ANY (%(calls)s::text[]) OR split_part(call_id, '.', 1) = ANY (%(calls)s::text[]))
ORDER BY key;

-- name: backgrounds
-- For each session, its last `recent` messages and the one that opened its turn.
SELECT s.id, s.agent, s.tenant_id, s.user_id, EXISTS (
        SELECT FROM {schema}.agent_mail WHERE session = s.key AND body IS NOT NULL) AS has_mail,
    (SELECT json_agg(m ORDER BY position)::text FROM {schema}.agent_messages m
        WHERE session = s.key AND position = ANY (
            ARRAY(SELECT generate_series(s.message_count - %(recent)s, s.message_count - 1))
            || (SELECT max(position) FROM {schema}.agent_facts WHERE session = s.key AND kind = 'turn'))) AS messages
FROM {schema}.agent_sessions s WHERE s.id = ANY (%(ids)s::text[]);

-- name: runs_by_time
-- A run's id begins with its time, so the primary key finds the newest `most` without a scan.
-- Postgres cannot look into JSON that has an escaped NUL, so that becomes a space first.
WITH newest AS MATERIALIZED (
    SELECT session, started_at, status, CASE WHEN status = 'failed'
        THEN replace(outcome::text, '\u0000', '\u0020')::json->'error'->>'code' END AS code, entry
    FROM {schema}.agent_runs WHERE id >= %(first_id)s::uuid ORDER BY id DESC LIMIT %(most)s
)
SELECT floor(extract(epoch FROM started_at - %(since)s::timestamptz) / %(seconds)s)::integer AS slot,
    coalesce(status, 'active') AS status, code, count(*) FILTER (
        WHERE entry NOT IN ('create', 'fork') AND (%(tenant_id)s::text IS NULL
            OR (SELECT tenant_id FROM {schema}.agent_sessions WHERE key = session) = %(tenant_id)s)) AS runs,
    count(*) AS rows_read
FROM newest GROUP BY 1, 2, 3;

-- name: backlog
SELECT agent, status, count(*) AS runs, to_json(min(updated_at)) AS oldest
FROM unnest(ARRAY['queued', 'active', 'paused']) wanted, LATERAL (
    SELECT agent, status, updated_at FROM {schema}.agent_sessions
    WHERE status = wanted AND (%(tenant_id)s::text IS NULL OR tenant_id = %(tenant_id)s)
    ORDER BY key LIMIT %(most)s) s
GROUP BY agent, status;

-- name: spend
-- Each row is the total of a tenant or, if it has an agent, of that agent.
-- The limit is outside the CTE, or Postgres might hope to reach it sooner by scanning from the oldest row.
WITH period AS MATERIALIZED (
    SELECT tenant_id, agent, cost FROM {schema}.agent_ledger
    WHERE at >= %(since)s AND (%(tenant_id)s::text IS NULL OR tenant_id = %(tenant_id)s)
)
SELECT tenant_id, agent, count(*) AS requests, coalesce(sum(cost), 0) AS cost, count(*) FILTER (WHERE cost IS NULL) AS unpriced
FROM (SELECT * FROM period LIMIT %(most)s) billed
GROUP BY GROUPING SETS ((tenant_id), (agent)) ORDER BY 4 DESC, 3 DESC, 1, 2;

-- name: sent
-- What became of the message that has an idempotency key, whether it opened a run or was posted.
SELECT m.id AS mail_id, CASE
    WHEN m.run_id IS NOT NULL
        OR EXISTS (SELECT FROM {schema}.agent_runs WHERE session = s.key AND idempotency_key = %(key)s) THEN 'delivered'
    WHEN m.body IS NOT NULL THEN 'waiting'
    WHEN m.id IS NOT NULL THEN 'withdrawn' END AS fate
FROM {schema}.agent_sessions s LEFT JOIN {schema}.agent_mail m ON m.session = s.key AND m.idempotency_key = %(key)s
WHERE s.id = %(id)s;
