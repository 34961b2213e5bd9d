-- name: session_key
(SELECT key FROM {schema}.agent_sessions WHERE id = %(id)s)

-- name: content
-- In slices, because a connection's buffer grows to its largest row and never shrinks.
-- The subquery unpacks the bytes once, which each `substring` would otherwise do.
SELECT format, label, place, substring(data FROM place FOR 131072) AS data
FROM (
    SELECT greatest(b.format, c.format) AS format, c.label::text, b.data || ''::bytea AS data
    FROM {schema}.agent_contents c JOIN {schema}.agent_blobs b ON b.key = c.blob
    WHERE c.session = {session_key} AND c.digest = %(digest)s OFFSET 0
) whole, generate_series(1, greatest(length(data), 1), 131072) place;

-- name: file
SELECT format, media_type, size, digest FROM {schema}.agent_files
WHERE session = {session_key} AND name = %(name)s ORDER BY key DESC LIMIT 1;
