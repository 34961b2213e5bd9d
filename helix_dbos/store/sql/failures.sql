-- name: find
-- Root sessions only: a failed sub-agent is retried by its parent.
SELECT s.key, s.id, s.run_id::text FROM {schema}.agent_sessions s JOIN {schema}.agent_runs r ON r.id = s.run_id
WHERE s.status = 'failed' AND s.parent IS NULL AND s.key > %(after)s
    AND (%(tenant_id)s::text IS NULL OR s.tenant_id = %(tenant_id)s)
    AND (%(agent)s::text IS NULL OR s.agent = %(agent)s)
    AND (%(within)s::interval IS NULL OR r.ended_at >= now() - %(within)s::interval)
    -- Postgres cannot look inside `json` that holds a NUL.
    AND (%(code)s::text IS NULL OR replace(r.outcome::text, E'\\u0000', E'\\u0020')::json->'error'->>'code' = %(code)s)
ORDER BY s.key LIMIT %(limit)s;

-- name: still_stands
SELECT FROM {schema}.agent_sessions WHERE id = %(id)s AND run_id = %(run)s::uuid;
