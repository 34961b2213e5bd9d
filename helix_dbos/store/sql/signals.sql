-- name: add_in_transaction
-- It locks no session, so the app's transaction holds no run up.
INSERT INTO {schema}.agent_signals (key, attempt, payload)
VALUES (%(key)s, CAST(%(attempt)s AS uuid), CAST(%(payload)s AS json)) ON CONFLICT (key) DO NOTHING RETURNING key;

-- name: add
-- Returns a row if this attempt has added the key, now or before. The wait is for a transaction that has added it too.
INSERT INTO {schema}.agent_signals (key, attempt, payload)
SELECT %(key)s, %(attempt)s::uuid, %(payload)s::json FROM set_config('lock_timeout', %(patience)s, true)
ON CONFLICT (key) DO UPDATE SET attempt = excluded.attempt WHERE agent_signals.attempt = excluded.attempt RETURNING key;

-- name: announce
-- `waiting` takes no lock, so it also has the sessions that the function had to pass over.
SELECT {schema}.agent_announce_v1(%(key)s) AS due, ARRAY(
    SELECT id FROM {schema}.agent_sessions WHERE status = 'paused' AND key = ANY (ARRAY(
        SELECT DISTINCT session FROM {schema}.agent_pending
        WHERE signal_key = %(key)s AND listed AND NOT settled AND answer IS NULL LIMIT %(limit)s))) AS waiting;

-- name: announce_all
-- In no fixed order, so that keys whose sessions are locked cannot keep the others waiting.
SELECT cardinality({schema}.agent_announce_v1(key)) AS woken FROM (
    SELECT key FROM (SELECT key FROM {schema}.agent_signals WHERE NOT announced ORDER BY created_at LIMIT 10 * %(limit)s) oldest
    ORDER BY random() LIMIT %(limit)s) chosen;

-- name: payloads
SELECT key, format, payload::text, to_json(created_at) AS created_at FROM {schema}.agent_signals WHERE key = ANY (%(keys)s);
