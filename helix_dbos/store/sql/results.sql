-- name: register
-- An agent that has had no on_result in any process for a day stops owing results, and loses those that it owes.
WITH seen AS (
    INSERT INTO {schema}.agent_result_takers (agent) SELECT unnest(%(takers)s::text[]) ORDER BY 1
    ON CONFLICT (agent) DO UPDATE SET seen_at = now()
), retired AS (
    DELETE FROM {schema}.agent_result_takers WHERE agent = ANY (%(others)s::text[]) AND seen_at < now() - interval '1 day'
    RETURNING agent
), dropped AS (
    DELETE FROM {schema}.agent_results WHERE agent IN (SELECT agent FROM retired) RETURNING agent
)
SELECT agent, count(*) AS results FROM dropped GROUP BY agent;

-- name: take
-- A result that waits behind an earlier one of its session is only put off. Settling that one makes it due again.
WITH due AS MATERIALIZED (
    SELECT key, EXISTS (
        SELECT FROM {schema}.agent_results WHERE session = o.session AND key < o.key AND due_at IS NOT NULL) AS behind
    FROM {schema}.agent_results o WHERE due_at <= now() AND agent = ANY (%(agents)s::text[]) AND format <= %(format)s
    ORDER BY due_at LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE {schema}.agent_results o SET attempts = attempts + (NOT behind)::integer,
    due_at = now() + CASE WHEN behind THEN interval '10 seconds' ELSE make_interval(secs => %(lease)s) END
FROM due WHERE o.key = due.key AND o.key = ANY (ARRAY(SELECT key FROM due))
RETURNING o.key, o.attempts, behind;

-- name: read
SELECT s.id, s.tenant_id, s.user_id, o.run_id::text, o.end_version, o.agent, o.status, o.format, o.usage, o.more_usage,
    o.outcome::text, o.state::text, o.context::text, o.reply::text, o.questions::text
FROM {schema}.agent_results o JOIN {schema}.agent_sessions s ON s.key = o.session WHERE o.key = %(key)s;

-- name: renew
UPDATE {schema}.agent_results SET due_at = now() + make_interval(secs => %(lease)s) WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_results JOIN unnest(%(keys)s::bigint[], %(attempts)s::integer[]) held (key, attempts)
        USING (key, attempts)
    WHERE due_at IS NOT NULL AND due_at < now() + make_interval(secs => %(lease)s) FOR NO KEY UPDATE OF agent_results SKIP LOCKED));

-- name: wake_next
-- Makes due the result that has waited behind the one in `settled`, unless it has been tried already.
woken AS (
    UPDATE {schema}.agent_results SET due_at = now() WHERE attempts = 0 AND key = (
        SELECT min(o.key) FROM {schema}.agent_results o JOIN settled USING (session)
        WHERE o.key > settled.key AND o.due_at IS NOT NULL AND settled.over)
)

-- name: settle
-- It may run in the handler's own transaction, so it is written as loading.sql explains.
WITH settled AS (
    DELETE FROM {schema}.agent_results WHERE key = CAST(%(key)s AS bigint) RETURNING key, session, true AS over
), {wake_next}
SELECT key FROM settled;

-- name: fail
WITH settled AS (
    UPDATE {schema}.agent_results SET error = %(error)s, failing_since = coalesce(failing_since, now()),
        due_at = CASE WHEN failing_since IS NULL OR failing_since > now() - interval '1 day'
            THEN now() + make_interval(secs => %(backoff)s) END
    WHERE key = %(key)s AND attempts = %(attempts)s RETURNING key, session, due_at IS NULL AS over
), {wake_next}
SELECT over AS parked FROM settled;

-- name: redeliver
WITH woken AS (
    UPDATE {schema}.agent_results SET due_at = now(), failing_since = NULL
    WHERE due_at IS NULL AND (%(run)s::text IS NULL OR run_id::text = %(run)s)
        AND (%(id)s::text IS NULL OR session = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s))
    RETURNING 1
)
SELECT count(*) AS results FROM woken;
