-- name: flush
SELECT {schema}.agent_flush_v1(%(owner)s, %(batches)s) AS stored;

-- name: read
-- For each wanted run and cursor, up to 200 rows or about 500 KB of the chunks after it.
SELECT r.id IS NOT NULL AS found, r.end_sequence, s.stream_head, s.stream_floor, c.first, c.format, c.body
FROM ROWS FROM (json_to_recordset(%(wanted)s::json) AS (run uuid, after bigint)) WITH ORDINALITY w
LEFT JOIN LATERAL (SELECT * FROM {schema}.agent_runs WHERE id = w.run LIMIT 1) r ON true
LEFT JOIN LATERAL (SELECT * FROM {schema}.agent_sessions WHERE key = r.session LIMIT 1) s ON true
LEFT JOIN LATERAL (
    SELECT min(first_sequence) AS first, max(format) AS format,
        string_agg(body, E'\n' ORDER BY last_sequence) AS body
    FROM (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY last_sequence) - octet_length(body) AS before
        FROM {schema}.agent_chunks
        WHERE session = s.key AND last_sequence > w.after
            AND last_sequence <= coalesce(r.end_sequence, s.stream_head)
        ORDER BY last_sequence LIMIT 200
    ) batch WHERE before < 500000
) c ON true
ORDER BY w.ordinality;
