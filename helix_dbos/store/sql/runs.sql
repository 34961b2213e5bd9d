-- name: from_run
-- A session's run: the one that is named, or else its current one.
FROM {schema}.agent_sessions s
LEFT JOIN {schema}.agent_runs r ON r.session = s.key AND r.id = coalesce(%(run)s::uuid, s.run_id)
WHERE s.id = %(id)s

-- name: find
SELECT r.id::text AS run_id, s.key, s.agent, coalesce(r.status, s.status) AS status, r.entry, r.start_sequence, r.end_sequence,
    greatest(s.stream_head, (SELECT max(last_sequence) FROM {schema}.agent_chunk_rows WHERE session = s.key)) AS head,
    s.stop IS NOT NULL AS stopping, s.mail_due_at IS NOT NULL AS has_mail
{from_run};

-- name: result
SELECT r.id::text AS run_id, s.key, s.agent, coalesce(r.status, s.status) AS status, r.format, r.usage, r.more_usage,
    r.outcome::text, r.end_version,
    (SELECT state::text FROM {schema}.agent_states WHERE session = s.key AND version <= r.end_version) AS state,
    (SELECT to_json(m)::text FROM {schema}.agent_messages m, {schema}.agent_checkpoints k
        WHERE (m.session, m.position) = (s.key, r.reply_position)
            AND (k.session, k.version) = (s.key, r.end_version) AND NOT k.retired) AS reply,
    (SELECT json_agg(p ORDER BY p.key)::text FROM {schema}.agent_pending p
        WHERE p.session = s.key AND s.run_id = r.id AND NOT p.settled AND p.answer IS NULL) AS questions
{from_run};

-- name: pause
SELECT k.id FROM {schema}.agent_runs r JOIN {schema}.agent_checkpoints k ON k.session = r.session
WHERE r.id = %(run)s AND k.version BETWEEN r.start_version AND r.end_version AND k.kind = 'paused';

-- name: answer
-- A call's answer, and the run that was opened under this key.
SELECT p.answer::text,
    (SELECT id::text FROM {schema}.agent_runs WHERE session = s.key AND idempotency_key = %(key)s) AS run_id
FROM {schema}.agent_sessions s JOIN {schema}.agent_pending p ON p.session = s.key
WHERE s.id = %(id)s AND p.call_id = %(call)s AND p.answer IS NOT NULL;

-- name: at_sequence
SELECT id::text AS run_id FROM {schema}.agent_runs
WHERE session = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s) AND start_sequence <= %(sequence)s
ORDER BY start_version DESC LIMIT 1;

-- name: later
-- A stop ends a paused run a second time, and then that run is itself what comes next.
SELECT asked.n - 1 AS place, (CASE WHEN r.status <> asked.status THEN asked.id ELSE later.id END)::text AS run_id
FROM unnest(%(runs)s::uuid[], %(statuses)s::text[]) WITH ORDINALITY asked (id, status, n)
LEFT JOIN LATERAL (SELECT session, start_version, status FROM {schema}.agent_runs WHERE id = asked.id LIMIT 1) r ON true
LEFT JOIN LATERAL (
    SELECT id FROM {schema}.agent_runs WHERE session = r.session AND start_version > r.start_version
    ORDER BY start_version LIMIT 1) later ON true
WHERE r.session IS NULL OR later.id IS NOT NULL OR r.status <> asked.status;
