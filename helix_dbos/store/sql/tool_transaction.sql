-- These go through the tool's own SQLAlchemy session, so their parameters are written its way.

-- name: end_earlier_try
-- A frozen process's try at this same call would hold its row locks until it woke. It can no longer commit.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = :tag AND usename = current_user AND pid <> pg_backend_pid();

-- name: tag
SELECT current_setting('transaction_isolation'), set_config('application_name', :tag, true);

-- name: check_constraints
SET CONSTRAINTS ALL IMMEDIATE;

-- name: limit_idling
-- The lock on a session or an owed result comes next. A frozen process, or a lost COMMIT, must not keep it for as
-- long as a read-back waits.
SELECT set_config('idle_in_transaction_session_timeout', '4s', true);
