-- name: bill
SELECT {schema}.agent_bill_v1(%(key)s::bigint, %(bills)s, %(run)s::uuid, %(lost_epoch)s::integer) AS done;

-- name: reserve
SELECT verdict, tightest, remaining FROM {schema}.agent_reserve_v1(%(budgets)s, %(requests)s);

-- name: spend
-- KEYS stands for the groups' names, each followed by a comma, and GROUPS for the same in brackets.
SELECT KEYS count(*) AS requests, count(*) FILTER (WHERE estimated) AS estimated,
    coalesce(sum(input_tokens), 0) AS input_tokens, coalesce(sum(output_tokens), 0) AS output_tokens,
    coalesce(sum(cached_tokens), 0) AS cached_tokens, coalesce(sum(cache_write_tokens), 0) AS cache_write_tokens,
    coalesce(sum(reasoning_tokens), 0) AS reasoning_tokens, coalesce(sum(cost), 0) AS cost,
    count(*) FILTER (WHERE cost IS NULL) AS unpriced
FROM {schema}.agent_ledger, LATERAL (
    SELECT to_char(at AT TIME ZONE 'UTC', 'YYYY-MM-DD') AS day, to_char(at AT TIME ZONE 'UTC', 'YYYY-MM-01') AS month) dates
WHERE (%(since)s::timestamptz IS NULL OR at >= %(since)s) AND (%(until)s::timestamptz IS NULL OR at < %(until)s)
    AND (%(tenant_id)s::text IS NULL OR tenant_id = %(tenant_id)s)
    AND (%(user_id)s::text IS NULL OR user_id = %(user_id)s)
    AND (%(agent)s::text IS NULL OR agent = %(agent)s)
GROUP BY GROUPS ORDER BY KEYS requests;

-- name: earlier_runs_of_turn
-- A turn begins with a start or a fork, or with a resume that brings a message. A retry is a fresh allowance too.
SELECT usage, more_usage FROM {schema}.agent_runs
WHERE session = %(key)s AND status IS NOT NULL AND start_version >= greatest(
    (SELECT start_version FROM {schema}.agent_runs WHERE session = %(key)s AND entry NOT IN ('answer', 'resume')
        ORDER BY start_version DESC LIMIT 1),
    (SELECT r.start_version FROM {schema}.agent_messages m JOIN {schema}.agent_runs r ON r.id = m.run_id
        WHERE m.session = %(key)s AND r.entry = 'resume' AND m.position = (
            SELECT max(position) FROM {schema}.agent_facts WHERE session = %(key)s AND kind = 'turn')));
