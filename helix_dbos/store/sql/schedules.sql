-- name: shown
key AS page_key, format, name, cron, timezone, request::text, to_json(next_tick) AS next_tick,
    to_json(last_tick) AS last_tick, last_session, last_error::text

-- name: now
SELECT to_json(now()) AS now;

-- name: keeps_its_tick
(s.taken_at IS NOT NULL OR (s.cron, s.timezone) = (excluded.cron, excluded.timezone))

-- name: put
-- A tick that is owed stays owed, unless the times themselves are changed before a worker takes it.
-- No row comes back if the name is another tenant's.
INSERT INTO {schema}.agent_schedules AS s (name, tenant_id, cron, timezone, request, next_tick, due_at)
VALUES (%(name)s, %(tenant_id)s, %(cron)s, %(timezone)s, %(request)s, %(first)s, %(first)s)
ON CONFLICT (name) DO UPDATE SET cron = excluded.cron, timezone = excluded.timezone, request = excluded.request,
    format = excluded.format,
    next_tick = CASE WHEN {keeps_its_tick} THEN s.next_tick ELSE excluded.next_tick END,
    due_at = CASE WHEN {keeps_its_tick} THEN s.due_at ELSE excluded.due_at END
WHERE s.tenant_id IS NOT DISTINCT FROM excluded.tenant_id
RETURNING {shown};

-- name: exists
SELECT FROM {schema}.agent_schedules WHERE name = %(name)s;

-- name: remove
DELETE FROM {schema}.agent_schedules WHERE name = %(name)s RETURNING key;

-- name: page
SELECT {shown} FROM {schema}.agent_schedules WHERE key > coalesce(CAST(%(cursor)s AS bigint), 0)
    AND (%(tenant_id)s::text IS NULL OR tenant_id = %(tenant_id)s)
ORDER BY key LIMIT %(limit)s;

-- name: last_turn_is_unfinished
-- A pause ends a run and not its turn. Later turns in the session are someone else's. Mail that a stop has held
-- counts as finished, since it would otherwise wait for ever: the next tick releases it.
EXISTS (
    SELECT FROM {schema}.agent_sessions last
    LEFT JOIN {schema}.agent_mail mail ON mail.session = last.key AND mail.id = s.last_message
    LEFT JOIN {schema}.agent_runs reader ON reader.id = mail.run_id
    WHERE last.id = s.last_session AND CASE
        WHEN s.last_message IS NOT NULL AND reader.id IS NULL THEN mail.body IS NOT NULL AND NOT mail.held
        ELSE NOT EXISTS (SELECT FROM {schema}.agent_runs
            WHERE session = last.key AND start_version >= coalesce(reader.start_version, 0) AND status <> 'paused') END)

-- name: take_due
-- Each is put off for `again` seconds, in case the worker that takes it dies.
WITH due AS MATERIALIZED (
    SELECT key, taken_at IS NULL AND {last_turn_is_unfinished} AS skipped FROM {schema}.agent_schedules s
    WHERE due_at <= now() AND format <= %(format)s ORDER BY due_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
)
UPDATE {schema}.agent_schedules s
SET due_at = now() + make_interval(secs => %(again)s),
    taken_at = CASE WHEN NOT skipped THEN coalesce(taken_at, now()) END,
    taken_request = CASE WHEN NOT skipped THEN coalesce(taken_request, request) END
FROM due WHERE s.key = due.key AND s.key = ANY (ARRAY(SELECT key FROM due))
RETURNING s.key, name, cron, timezone, to_json(next_tick) AS tick, taken_request::text AS request,
    to_json(coalesce(taken_at, now())) AS taken_at, to_json(now()) AS now;

-- name: is_as_taken
-- If the times have changed, the tick falls due again, and the next is worked out from the new ones.
key = %(key)s AND next_tick = %(tick)s AND cron = %(cron)s AND timezone = %(timezone)s

-- name: skip
UPDATE {schema}.agent_schedules SET next_tick = %(following)s, due_at = %(following)s
WHERE {is_as_taken} AND taken_at IS NULL;

-- name: record
UPDATE {schema}.agent_schedules
SET next_tick = %(following)s, due_at = %(following)s, taken_at = NULL, taken_request = NULL,
    last_tick = next_tick, last_session = %(session)s, last_message = %(message)s, last_error = %(error)s
WHERE {is_as_taken};
