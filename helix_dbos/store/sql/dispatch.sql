-- name: is_waiting
(status = 'queued' AND NOT dispatched AND stop IS NULL AND parent IS NULL)

-- name: look
-- All that an idle worker asks at each tick.
SELECT (SELECT true FROM {schema}.agent_sessions WHERE {is_waiting}
        ORDER BY agent, {schema}.agent_lane_v1(tenant_id, user_id) LIMIT 1) AS waiting,
    (SELECT true FROM {schema}.agent_sessions WHERE coalesce(due_at, guarded_due_at) <= now() AND NOT {is_waiting}
        ORDER BY coalesce(due_at, guarded_due_at) LIMIT 1) AS due,
    (SELECT true FROM {schema}.agent_sessions WHERE mail_due_at <= now() AND status IN ('completed', 'failed', 'interrupted')
        ORDER BY mail_due_at LIMIT 1) AS mail,
    (SELECT true FROM {schema}.agent_signals WHERE NOT announced ORDER BY created_at LIMIT 1) AS signals,
    (SELECT true FROM {schema}.agent_results WHERE due_at <= now() ORDER BY due_at LIMIT 1) AS results,
    (SELECT true FROM {schema}.agent_schedules WHERE due_at <= now() ORDER BY due_at LIMIT 1) AS ticks;

-- name: survey
-- What a worker asks less often.
SELECT EXISTS (SELECT FROM {schema}.agent_replicas WHERE alive_until <= %(as_of)s) OR EXISTS (
        SELECT FROM {schema}.agent_sessions s WHERE %(as_of)s::timestamptz IS NOT NULL AND owner IS NOT NULL
            AND NOT EXISTS (SELECT FROM {schema}.agent_replicas WHERE id = s.owner)) AS deaths,
    EXISTS (SELECT FROM {schema}.agent_sessions WHERE owner = %(owner)s) AS owning,
    ARRAY(SELECT DISTINCT agent FROM {schema}.agent_sessions WHERE %(queues)s AND status = 'queued' AND dispatched) AS enqueued;

-- name: backlog
SELECT s.agent, count(*) AS runs, extract(epoch FROM now() - min(r.started_at))::float AS seconds
FROM {schema}.agent_sessions s JOIN {schema}.agent_runs r ON r.id = s.run_id WHERE s.status = 'queued' GROUP BY s.agent;

-- name: take_turns
SELECT id, run_id::text, epoch, agent, tenant_id, user_id FROM {schema}.agent_take_turns_v1(string_to_array(%(agents)s, ' '),
    %(after_agent)s, %(after_lane)s, %(served)s, %(room)s, %(held)s, %(share)s, make_interval(secs => %(again)s), %(format)s);

-- name: take_due
-- Any worker can end a stopped run, but one that knows its agent can also call its hooks. The longer a run has
-- been on a DBOS queue, the less often it is looked at.
WITH due AS MATERIALIZED (
    SELECT key, dispatched FROM {schema}.agent_sessions s
    WHERE coalesce(due_at, guarded_due_at) <= now() AND NOT {is_waiting} AND format <= %(format)s
        AND (agent = ANY (string_to_array(%(agents)s, ' ')) OR stop IS NOT NULL AND NOT EXISTS (
            SELECT FROM {schema}.agent_replicas WHERE alive_until > now() AND s.agent = ANY (agents) AND format >= s.format))
    ORDER BY coalesce(due_at, guarded_due_at) LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
)
UPDATE {schema}.agent_sessions s
SET dispatched = true, due_at = now() + make_interval(secs => %(again)s) + CASE
    WHEN s.status = 'queued' AND due.dispatched THEN least((now() - s.updated_at) / 4, '5 minutes') ELSE '0' END
FROM due WHERE s.key = due.key AND s.key = ANY (ARRAY(SELECT key FROM due))
RETURNING s.id, s.run_id::text, s.epoch, s.agent, s.tenant_id, s.user_id, s.parent IS NOT NULL AS child,
    s.status = 'paused' AS paused, s.stop IS NOT NULL AS stopping, due.dispatched;
