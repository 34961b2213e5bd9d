-- These leave the session's row alone while a run is going. Its commits make versions of that row, and while an old
-- transaction is open, each read of it has to step over them all.

-- name: flush
SELECT {schema}.agent_flush_v2(%(owner)s, %(runs)s::uuid[], %(batches)s, %(publish)s) AS stored;

-- name: read
-- For each wanted run and cursor, up to 200 rows or about 250 KB of the chunks after it.
SELECT r.id IS NOT NULL AS found, r.end_sequence, h.head, c.first, c.format, c.body,
    CASE WHEN r.status IS NOT NULL OR w.after < r.start_sequence
        THEN (SELECT stream_floor FROM {schema}.agent_sessions WHERE key = r.session) END AS floor
FROM ROWS FROM (json_to_recordset(%(wanted)s::json) AS (run uuid, after bigint)) WITH ORDINALITY w
LEFT JOIN LATERAL (SELECT * FROM {schema}.agent_runs WHERE id = w.run LIMIT 1) r ON true
LEFT JOIN LATERAL (
    SELECT coalesce(r.end_sequence, max(last_sequence), r.start_sequence) AS head FROM {schema}.agent_chunk_rows
    WHERE session = r.session AND last_sequence > r.start_sequence
) h ON true
LEFT JOIN LATERAL (
    SELECT min(first_sequence) AS first, max(format) AS format,
        string_agg(CASE WHEN excerpt IS NULL THEN body ELSE {schema}.agent_whole_chunks_v1(session, body, excerpt) END,
            E'\n' ORDER BY last_sequence) AS body
    FROM (
        SELECT *, sum(size) OVER (ORDER BY last_sequence) - size AS before
        FROM {schema}.agent_chunk_rows, LATERAL (SELECT octet_length(body) + coalesce(excerpt[3], 0) AS size) whole
        WHERE session = r.session AND last_sequence > w.after AND last_sequence <= h.head
        ORDER BY last_sequence LIMIT 200
    ) batch WHERE before < 250000
) c ON true
ORDER BY w.ordinality;

-- name: news
-- Which of the wanted runs have ended, are gone, or have chunks after their cursor. They are counted from 1.
SELECT w.ordinality AS number
FROM ROWS FROM (json_to_recordset(%(wanted)s::json) AS (run uuid, after bigint)) WITH ORDINALITY w
WHERE coalesce((
    SELECT r.status IS NOT NULL OR w.after IS NOT NULL AND (
        SELECT true FROM {schema}.agent_chunk_rows WHERE session = r.session AND last_sequence > w.after LIMIT 1) IS TRUE
    FROM {schema}.agent_runs r WHERE id = w.run), true);
