-- name: add
INSERT INTO {schema}.agent_child_stops (child_id, agent, request) VALUES (%(child_id)s, %(agent)s, %(request)s)
ON CONFLICT (child_id) DO NOTHING;

-- name: take_due
-- Each is put off for `seconds`, in case the process that takes it dies.
UPDATE {schema}.agent_child_stops
SET due_at = now() + make_interval(secs => %(seconds)s), attempts = attempts + 1, sending = true
WHERE child_id = ANY (ARRAY(
    SELECT child_id FROM {schema}.agent_child_stops
    WHERE due_at <= now() AND agent = ANY (%(agents)s) AND format <= %(format)s
    ORDER BY due_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
RETURNING child_id, agent, request::text, attempts;

-- name: put_off
UPDATE {schema}.agent_child_stops SET due_at = now() + make_interval(secs => %(seconds)s), sending = false
WHERE child_id = %(child_id)s AND attempts = %(attempts)s;

-- name: remove
DELETE FROM {schema}.agent_child_stops WHERE child_id = %(child_id)s AND attempts = %(attempts)s;

-- name: withdraw
-- Returns a row if the stop is being sent just now, and so had to stay.
WITH found AS (
    SELECT child_id, sending AND due_at > now() AS on_its_way FROM {schema}.agent_child_stops
    WHERE child_id = %(child_id)s FOR UPDATE
), removed AS (
    DELETE FROM {schema}.agent_child_stops WHERE child_id IN (SELECT child_id FROM found WHERE NOT on_its_way)
)
SELECT child_id FROM found WHERE on_its_way;
