-- name: with_tree
WITH RECURSIVE tree AS (
    SELECT key, status FROM {schema}.agent_sessions WHERE key = %(key)s
    UNION ALL SELECT s.key, s.status FROM {schema}.agent_sessions s JOIN tree ON s.parent = tree.key
)

-- name: running_in_tree
{with_tree} SELECT key FROM tree WHERE status IN ('queued', 'active') LIMIT 1;

-- name: runs_in_tree
{with_tree}
SELECT r.id::text AS run_id, CASE WHEN r.status IS NULL THEN s.epoch ELSE r.epochs END AS epochs
FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session
WHERE r.session = ANY (ARRAY(SELECT key FROM tree));

-- name: delete_tree
-- The foreign keys take the session's rows and its children with it.
DELETE FROM {schema}.agent_sessions WHERE key = (SELECT {schema}.agent_lock_tree_v1(%(key)s::bigint, %(patience)s));

-- name: companions
-- A replaced owner of the parent's run sees none, so it cannot end one that its successor spawned.
SELECT s.companion, s.id, s.agent, s.status, s.dismissed, (
    SELECT json_agg(r ORDER BY start_version) FROM (
        SELECT id, status, usage, more_usage, start_version,
            coalesce(lead(entry) OVER (ORDER BY start_version) = 'retry', false) AS retried
        FROM {schema}.agent_runs WHERE session = s.key) r
    WHERE status IS NOT NULL
) AS ended_runs
FROM {schema}.agent_sessions s
WHERE s.parent = %(key)s AND s.companion IS NOT NULL
    AND EXISTS (SELECT FROM {schema}.agent_sessions WHERE key = %(key)s AND run_id = %(run)s AND epoch = %(epoch)s)
ORDER BY s.key;

-- name: previous_outcome
-- How the run before this one ended, if this one is a retry.
SELECT p.outcome::text FROM {schema}.agent_runs r, LATERAL (
    SELECT outcome FROM {schema}.agent_runs WHERE session = r.session AND start_version < r.start_version
    ORDER BY start_version DESC LIMIT 1) p
WHERE r.id = %(run)s AND r.entry = 'retry';

-- name: dismiss
-- Its timers are withdrawn, or one would bring it back.
WITH dismissed AS (
    UPDATE {schema}.agent_sessions SET dismissed = true, mail_due_at = NULL
    WHERE key = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s FOR NO KEY UPDATE NOWAIT) RETURNING key
)
UPDATE {schema}.agent_mail SET body = NULL, context = NULL, metadata = NULL
WHERE session = (SELECT key FROM dismissed) AND body IS NOT NULL;
