-- name: store_identity
SELECT current_database() AS database, floor(extract(epoch FROM min(applied_at)) * 1000)::bigint AS made,
    (SELECT min(secret::text) FROM {schema}.agent_secrets) AS secret
FROM {schema}.agent_migrations;

-- name: beat
INSERT INTO {schema}.agent_replicas (id, alive_until, format, version, agents)
VALUES (%(id)s, now() + make_interval(secs => %(lease)s), %(format)s, %(version)s, string_to_array(%(agents)s, ' '))
ON CONFLICT (id) DO UPDATE SET alive_until = excluded.alive_until
RETURNING to_json(now()) AS now,
    EXISTS (SELECT FROM {schema}.agent_replicas WHERE format = 1 AND alive_until > now()) AS first_release_alive;

-- name: live_versions
SELECT version FROM {schema}.agent_replicas WHERE alive_until > now() AND %(agent)s = ANY (agents);

-- name: claim
WITH claimed AS (
    UPDATE {schema}.agent_sessions
    SET owner = %(owner)s, due_at = NULL, claims = claims + (owner IS NULL)::integer, status = 'active'
    WHERE key = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s FOR NO KEY UPDATE NOWAIT)
        AND run_id = %(run)s AND epoch = %(epoch)s AND status IN ('queued', 'active')
        AND (owner IS NULL OR owner = %(owner)s)
    RETURNING claims, (SELECT owner IS NULL FROM {schema}.agent_sessions WHERE id = %(id)s) AS fresh
), counted AS (
    UPDATE {schema}.agent_runs SET claims = agent_runs.claims + 1 FROM claimed WHERE id = %(run)s AND fresh
)
SELECT claims FROM claimed;

-- name: release_sessions
-- Raising the epoch is the fence: whatever the old owner still sends is refused.
UPDATE {schema}.agent_sessions
SET owner = NULL, epoch = epoch + 1, dispatched = false, status = 'queued',
    due_at = (SELECT started_at FROM {schema}.agent_runs WHERE id = run_id)

-- name: release
-- A run whose row is locked is found again by a later check.
{release_sessions}, claims = greatest(claims - %(forgiven)s, 0)
WHERE key = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s FOR NO KEY UPDATE SKIP LOCKED)
    AND run_id = %(run)s AND epoch = %(epoch)s AND status IN ('queued', 'active')
    AND owner IS NOT DISTINCT FROM %(owner)s::uuid;

-- name: release_orphans
{release_sessions}
WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_sessions s
    WHERE owner IS NOT NULL
        AND NOT EXISTS (SELECT FROM {schema}.agent_replicas WHERE id = s.owner AND alive_until > %(as_of)s)
    FOR NO KEY UPDATE SKIP LOCKED))
RETURNING id, run_id::text, agent;

-- name: bury_replicas
-- A replica that has gone may have taken queued runs with it, or been the last of its version.
-- A run that waits for its provider keeps its time.
WITH gone AS (DELETE FROM {schema}.agent_replicas WHERE alive_until <= %(as_of)s RETURNING id),
woken AS (
    UPDATE {schema}.agent_sessions SET due_at = now() WHERE key = ANY (ARRAY(
        SELECT key FROM {schema}.agent_sessions s
        WHERE status = 'queued' AND owner IS NULL AND dispatched AND EXISTS (SELECT FROM gone) AND NOT EXISTS (
            SELECT FROM {schema}.agent_checkpoints WHERE session = s.key AND version = s.version AND kind = 'deferred')
        FOR NO KEY UPDATE SKIP LOCKED))
)
SELECT count(*) AS buried FROM gone;

-- name: owned
SELECT id, run_id::text, epoch, stop FROM {schema}.agent_sessions WHERE owner = %(owner)s;

-- name: current_epochs
SELECT r.id::text AS run_id, s.epoch FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session
WHERE r.id = ANY (%(runs)s::uuid[]) AND r.status IS NULL
UNION ALL SELECT id::text, epochs FROM {schema}.agent_runs
WHERE id = ANY (%(runs)s::uuid[]) AND ended_at > now() - make_interval(secs => %(ended_within)s);

-- name: request_stop
WITH stop AS MATERIALIZED (
    SELECT {schema}.agent_request_stop_v1(
        {schema}.agent_lock_tree_v1(%(key)s::bigint, %(patience)s), %(run)s, %(request)s, %(overrides)s) AS asked
)
SELECT asked, CASE WHEN asked IS NOT NULL THEN {schema}.agent_hold_idle_mail_v1(%(key)s::bigint) END AS held FROM stop;
