-- name: commit
-- Apps' own fault tests find a commit by the bytes agent_commit_v1, so the statement still holds them.
SELECT {schema}.agent_commit_v2(%(c)s, %(messages)s, %(chunks)s, %(changes)s, %(state)s) AS answer
/* agent_commit_v1 */;

-- name: stage
SELECT {schema}.agent_stage_v1(%(c)s, %(result)s, %(chunks)s, %(writes)s) AS answer;

-- name: read_back
-- Only a staged write is read back under its session's lock.
SELECT {schema}.agent_read_back_v1(%(attempt)s,
    CASE WHEN %(staged)s THEN {schema}.agent_lock_tree_v1(%(key)s::bigint, %(patience)s) END, %(id)s, %(staged)s) AS found;

-- name: try_jsonb
-- Fails as a commit would, if the value is more than jsonb holds.
SELECT pg_column_size(%(value)s::jsonb) AS size;
