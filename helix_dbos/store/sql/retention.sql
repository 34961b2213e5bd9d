-- These statements skip any row that is locked. So they never wait on live traffic, cannot deadlock with it, and
-- may run on several replicas at once.

-- name: expire_chunks
-- A run is checked again as it is updated, since a paused one ends a second time if it is stopped.
-- A running parent may still have to copy its child's chunks.
WITH old AS MATERIALIZED (
    SELECT r.id FROM {schema}.agent_runs r JOIN {schema}.agent_sessions s ON s.key = r.session
    WHERE r.ended_at <= now() - %(age)s AND NOT r.expired AND NOT (s.delegated AND EXISTS (
        SELECT FROM {schema}.agent_sessions WHERE key = s.parent AND status IN ('queued', 'active')))
    ORDER BY r.ended_at LIMIT %(limit)s FOR NO KEY UPDATE OF s SKIP LOCKED
), marked AS (
    UPDATE {schema}.agent_runs SET expired = true
    WHERE id = ANY (ARRAY(SELECT id FROM old)) AND ended_at <= now() - %(age)s AND NOT expired
    RETURNING session, end_sequence
), floors AS (
    UPDATE {schema}.agent_sessions s SET stream_floor = greatest(s.stream_floor, m.floor)
    FROM (SELECT session, max(end_sequence) AS floor FROM marked GROUP BY session) m
    WHERE s.key = m.session RETURNING s.key, s.stream_floor
), removed AS (
    DELETE FROM {schema}.agent_chunk_rows c USING floors f
    WHERE c.session = f.key AND c.last_sequence <= f.stream_floor
)
SELECT count(*) AS expired FROM marked;

-- name: expire_voids
WITH removed AS (
    DELETE FROM {schema}.agent_checkpoints WHERE id = ANY (ARRAY(
        SELECT id FROM {schema}.agent_checkpoints WHERE session IS NULL AND created_at <= now() - %(age)s
        LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
    RETURNING 1
)
SELECT count(*) AS expired FROM removed;

-- name: expire_child_stops
DELETE FROM {schema}.agent_child_stops WHERE child_id = ANY (ARRAY(
    SELECT child_id FROM {schema}.agent_child_stops WHERE created_at <= now() - %(age)s FOR UPDATE SKIP LOCKED))
RETURNING child_id;

-- name: expire_signals
WITH removed AS (
    DELETE FROM {schema}.agent_signals WHERE key = ANY (ARRAY(
        SELECT key FROM {schema}.agent_signals g WHERE announced AND created_at <= now() - %(age)s AND NOT EXISTS (
            SELECT FROM {schema}.agent_pending WHERE signal_key = g.key AND listed AND NOT settled AND answer IS NULL)
        ORDER BY created_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
    RETURNING 1
)
SELECT count(*) AS expired FROM removed;

-- name: is_idle
-- A session `s` that has nothing more to do: no mail but what a stop has held, and no result to deliver.
status IN ('completed', 'failed', 'interrupted') AND s.updated_at <= now() - %(age)s AND mail_due_at IS NULL
    AND NOT EXISTS (SELECT FROM {schema}.agent_results WHERE session = s.key)

-- name: scan_roots
SELECT max(key) AS last, array_agg(key ORDER BY key) FILTER (WHERE parent IS NULL AND {is_idle}) AS roots
FROM (SELECT * FROM {schema}.agent_sessions WHERE key > %(after)s ORDER BY key LIMIT %(limit)s) s;

-- name: with_trees
WITH RECURSIVE tree AS (
    SELECT key AS root, key, version, {is_idle} AS idle
    FROM {schema}.agent_sessions s WHERE key = ANY (%(roots)s::bigint[])
    UNION ALL SELECT tree.root, s.key, s.version, {is_idle}
    FROM {schema}.agent_sessions s JOIN tree ON s.parent = tree.key
)

-- name: count_trees
{with_trees} SELECT count(*) AS sessions, NULL AS epochs FROM tree GROUP BY root HAVING bool_and(idle);

-- name: delete_trees
-- Locking returns a row's newest version. If that is the one seen before for every session of a tree, none has
-- woken since, so none has gained a child either.
{with_trees}, locked AS MATERIALIZED (
    SELECT key, version FROM {schema}.agent_sessions
    WHERE key = ANY (ARRAY(SELECT key FROM tree WHERE root NOT IN (SELECT root FROM tree WHERE NOT idle)))
        AND mail_due_at IS NULL
    FOR UPDATE SKIP LOCKED
), whole AS (
    SELECT root, array_agg(key) AS keys FROM tree LEFT JOIN locked USING (key)
    GROUP BY root HAVING bool_and(locked.version IS NOT DISTINCT FROM tree.version)
), removed AS (
    DELETE FROM {schema}.agent_sessions WHERE key = ANY (ARRAY(SELECT root FROM whole))
)
SELECT cardinality(keys) AS sessions,
    (SELECT json_object_agg(id, epochs) FROM {schema}.agent_runs WHERE session = ANY (keys)) AS epochs
FROM whole;
