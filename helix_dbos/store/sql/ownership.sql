-- name: store_identity
SELECT current_database() AS database, floor(extract(epoch FROM min(applied_at)) * 1000)::bigint AS made
FROM {schema}.agent_migrations;

-- name: beat
INSERT INTO {schema}.agent_replicas (id, alive_until, format, version, agents)
VALUES (%(id)s, now() + make_interval(secs => %(lease)s), %(format)s, %(version)s, %(agents)s)
ON CONFLICT (id) DO UPDATE SET alive_until = excluded.alive_until
RETURNING to_json(now()) AS now;

-- name: live_versions
SELECT version FROM {schema}.agent_replicas WHERE alive_until > now() AND %(agent)s = ANY (agents);

-- name: claim
WITH claimed AS (
    UPDATE {schema}.agent_sessions
    SET owner = %(owner)s, due_at = NULL, claims = claims + (owner IS NULL)::integer, status = 'active'
    WHERE id = %(id)s AND run_id = %(run)s AND epoch = %(epoch)s AND status IN ('queued', 'active')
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
{release_sessions}, claims = greatest(claims - %(forgiven)s, 0)
WHERE id = %(id)s AND run_id = %(run)s AND epoch = %(epoch)s AND status IN ('queued', 'active')
    AND owner IS NOT DISTINCT FROM %(owner)s::uuid;

-- name: release_orphans
{release_sessions}
WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_sessions s
    WHERE owner IS NOT NULL
        AND NOT EXISTS (SELECT FROM {schema}.agent_replicas WHERE id = s.owner AND alive_until > %(as_of)s)
    FOR NO KEY UPDATE SKIP LOCKED))
RETURNING id, run_id::text;

-- name: bury_replicas
-- A replica that has gone may have taken queued runs with it, or been the last of its version.
WITH gone AS (DELETE FROM {schema}.agent_replicas WHERE alive_until <= %(as_of)s RETURNING id),
woken AS (
    UPDATE {schema}.agent_sessions SET due_at = now() WHERE key = ANY (ARRAY(
        SELECT key FROM {schema}.agent_sessions
        WHERE status = 'queued' AND owner IS NULL AND dispatched AND EXISTS (SELECT FROM gone)
        FOR NO KEY UPDATE SKIP LOCKED))
)
SELECT count(*) AS buried FROM gone;

-- name: owned
SELECT id, run_id::text, epoch, stop FROM {schema}.agent_sessions WHERE owner = %(owner)s;

-- name: current_epochs
SELECT r.id::text AS run_id, s.epoch FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session
WHERE r.id = ANY (%(runs)s::uuid[]) AND r.status IS NULL;

-- name: select_due
SELECT key, dispatched FROM {schema}.agent_sessions s
WHERE coalesce(due_at, guarded_due_at) <= now() AND format <= %(format)s

-- name: needs_slot
(status = 'queued' AND stop IS NULL AND parent IS NULL AND agent = ANY (%(slot_agents)s))

-- name: take_due
-- Runs that need a slot are taken only while there is room. Any worker can end a stopped run, but one that knows
-- its agent can also call its hooks. The longer a run has been on a DBOS queue, the less often it is looked at.
WITH waiting AS MATERIALIZED (
    {select_due} AND {needs_slot}
    ORDER BY coalesce(due_at, guarded_due_at) LIMIT %(room)s FOR NO KEY UPDATE SKIP LOCKED
), others AS MATERIALIZED (
    {select_due} AND NOT {needs_slot} AND (agent = ANY (%(agents)s) OR stop IS NOT NULL AND NOT EXISTS (
        SELECT FROM {schema}.agent_replicas WHERE alive_until > now() AND s.agent = ANY (agents) AND format >= s.format))
    ORDER BY coalesce(due_at, guarded_due_at) LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
), due AS (SELECT * FROM waiting UNION ALL SELECT * FROM others)
UPDATE {schema}.agent_sessions s
SET dispatched = true, due_at = now() + make_interval(secs => %(again)s) + CASE
    WHEN s.status = 'queued' AND due.dispatched THEN least((now() - s.updated_at) / 4, '5 minutes') ELSE '0' END
FROM due WHERE s.key = due.key AND s.key = ANY (ARRAY(SELECT key FROM due))
RETURNING s.id, s.run_id::text, s.epoch, s.agent, s.parent IS NOT NULL AS child, s.status = 'paused' AS paused,
    s.stop IS NOT NULL AS stopping, due.dispatched;

-- name: request_stop
SELECT {schema}.agent_request_stop_v1(%(key)s::bigint, %(run)s, %(request)s, %(overrides)s) AS asked;
