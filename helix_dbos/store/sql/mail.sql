-- A sender may run the first of these in the app's own transaction, so it is written as loading.sql explains.

-- name: addressee
-- The session, and the mail of it that has this id or this idempotency key.
SELECT s.format, s.key, s.agent, s.tenant_id, s.user_id, s.delegated, m.id AS message_id, m.fingerprint,
    CASE WHEN CAST(%(metadata)s AS boolean) THEN s.metadata::text END AS metadata
FROM {schema}.agent_sessions s LEFT JOIN LATERAL (
    SELECT id, fingerprint FROM {schema}.agent_mail WHERE session = s.key AND id = %(message_id)s
    UNION ALL SELECT id, fingerprint FROM {schema}.agent_mail
    WHERE session = s.key AND idempotency_key = CAST(%(key)s AS text) LIMIT 1) m ON true
WHERE s.id = %(id)s;

-- name: due
-- The oldest mail that is due, up to a size. An entry may run this in the app's own transaction too. Held mail is
-- left out unless other mail wants a reply, or `released` says that an entry is about to release it.
WITH due AS (
    SELECT * FROM {schema}.agent_mail
    WHERE session = CAST(%(session)s AS bigint) AND body IS NOT NULL AND due_at <= clock_timestamp()
        AND NOT (CAST(%(steering)s AS boolean) AND mode = 'queue')
), free AS (
    SELECT *, sum(octet_length(body::text)) OVER earlier AS before FROM due
    WHERE NOT held OR CAST(%(released)s AS boolean) OR EXISTS (SELECT FROM due WHERE NOT held AND mode <> 'append')
    WINDOW earlier AS (ORDER BY due_at, key ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
)
SELECT format, role, mode, unless_message, body::text, context::text, metadata::text FROM free
WHERE coalesce(before, 0) < CAST(%(bytes)s AS bigint) ORDER BY due_at, key;

-- name: post
SELECT {schema}.agent_post_v1(%(c)s) AS answer;

-- name: withdraw
SELECT {schema}.agent_withdraw_v1(%(id)s, %(message_id)s, %(name)s, %(attempt)s, %(patience)s) AS withdrawn;

-- name: take_sessions
-- Idle sessions whose mail is due. Each is put off, in case its taker dies.
UPDATE {schema}.agent_sessions SET mail_due_at = now() + make_interval(secs => %(again)s)
WHERE key = ANY (ARRAY(
    SELECT key FROM {schema}.agent_sessions
    WHERE mail_due_at <= now() AND status IN ('completed', 'failed', 'interrupted')
        AND agent = ANY (string_to_array(%(agents)s, ' ')) AND format <= %(format)s
    ORDER BY mail_due_at LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED))
RETURNING id;

-- name: fates
-- Those of these messages that no longer wait, by their place in the arrays. One that is gone has no run.
SELECT asked.n - 1 AS place, m.run_id::text, m.waits IS TRUE AS held
FROM unnest(%(sessions)s::text[], %(messages)s::text[], %(unless_held)s::boolean[])
    WITH ORDINALITY asked (session_id, message_id, unless_held, n)
LEFT JOIN LATERAL (
    SELECT run_id, held, body IS NOT NULL AS waits FROM {schema}.agent_mail
    WHERE session = (SELECT key FROM {schema}.agent_sessions WHERE id = asked.session_id) AND id = asked.message_id
    LIMIT 1) m ON true
WHERE m.waits IS NOT TRUE OR (asked.unless_held AND m.held);

-- name: posted
SELECT id FROM {schema}.agent_mail
WHERE session = (SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s) AND id = %(message_id)s;
