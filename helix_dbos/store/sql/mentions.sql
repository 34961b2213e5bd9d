-- A user as the author or the approver in other people's sessions. Nothing indexes that, so a tenant's sessions are
-- searched a few at a time. The search is by text, and the caller parses what it finds.

-- name: next_sessions
SELECT key FROM {schema}.agent_sessions
WHERE (tenant_id = %(tenant_id)s OR %(tenant_id)s::text IS NULL AND tenant_id IS NULL)
    AND user_id IS DISTINCT FROM %(user_id)s AND key > %(after)s
ORDER BY key LIMIT %(limit)s;

-- name: among
session = ANY (%(keys)s::bigint[])

-- name: find
SELECT s.key, s.id, s.version, r.kind, r.name, r.stored FROM (
    SELECT session, 'message' AS kind, position::text AS name, body::text AS stored FROM {schema}.agent_messages WHERE {among}
    UNION ALL SELECT session, 'staged', call_id, result::text FROM {schema}.agent_staging WHERE {among}
    UNION ALL SELECT session, 'answer', call_id, answer::text FROM {schema}.agent_pending WHERE {among}
    UNION ALL SELECT session, 'mail', id, body::text FROM {schema}.agent_mail WHERE {among}
    UNION ALL SELECT session, 'compaction', version::text, body::text FROM {schema}.agent_compactions WHERE {among}
    UNION ALL SELECT session, 'chunks', last_sequence::text, body FROM {schema}.agent_chunks WHERE {among}
) r JOIN {schema}.agent_sessions s ON s.key = r.session
WHERE strpos(r.stored, %(quoted_id)s) > 0 ORDER BY s.key, length(r.name), r.name;

-- name: rewrite
-- Only a session that no process holds, and that is as it was read. Raising its version keeps any process from
-- going on with a copy that it has in memory. `digests` are of the files that the new rows no longer have.
WITH pinned AS (
    UPDATE {schema}.agent_sessions
    SET version = version + 1, indexed_version = CASE WHEN indexed_version = version THEN version + 1 END
    WHERE key = (SELECT %(key)s::bigint FROM set_config('lock_timeout', %(patience)s, true))
        AND version = %(version)s AND owner IS NULL
    RETURNING key
), new AS (
    SELECT key, kind, name, stored
    FROM pinned, unnest(%(kinds)s::text[], %(names)s::text[], %(texts)s::text[]) given (kind, name, stored)
), messages AS (
    UPDATE {schema}.agent_messages SET body = stored::json FROM new
    WHERE session = new.key AND new.kind = 'message' AND position::text = new.name
), staged AS (
    UPDATE {schema}.agent_staging SET result = stored::json FROM new
    WHERE session = new.key AND new.kind = 'staged' AND call_id = new.name
), answers AS (
    UPDATE {schema}.agent_pending SET answer = stored::json FROM new
    WHERE session = new.key AND new.kind = 'answer' AND call_id = new.name
), compactions AS (
    UPDATE {schema}.agent_compactions SET body = stored::json FROM new
    WHERE session = new.key AND new.kind = 'compaction' AND version::text = new.name
), chunks AS (
    UPDATE {schema}.agent_chunk_rows SET body = stored, excerpt = NULL FROM new
    WHERE session = new.key AND new.kind = 'chunks' AND last_sequence::text = new.name
), files AS (
    DELETE FROM {schema}.agent_contents c WHERE session = (SELECT key FROM pinned) AND digest = ANY (%(digests)s::text[])
        AND NOT EXISTS (SELECT FROM {schema}.agent_files WHERE session = c.session AND digest = c.digest)
        AND NOT EXISTS (SELECT FROM {schema}.agent_mail WHERE session = c.session AND strpos(body::text, c.digest) > 0)
        AND NOT EXISTS (SELECT FROM {schema}.agent_staging WHERE session = c.session AND strpos(result::text, c.digest) > 0)
        AND NOT EXISTS (
            SELECT FROM {schema}.agent_messages m LEFT JOIN new ON new.kind = 'message' AND new.name = m.position::text
            WHERE m.session = c.session AND strpos(coalesce(new.stored, m.body::text), c.digest) > 0)
)
SELECT key FROM pinned;
