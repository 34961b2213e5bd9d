-- name: survey
-- Catalogs only, so that it answers whatever the role's rights are.
WITH home AS (SELECT oid FROM pg_namespace WHERE nspname = %(schema)s),
used AS (
    SELECT oid, relname, relkind FROM pg_class
    WHERE relnamespace = (SELECT oid FROM home) AND relkind IN ('r', 'p', 'v', 'S')
        AND relname ~ '^(agent_|workflow_|(dbos_migrations|operation_outputs|queues|application_versions)$)'
)
SELECT current_user::text AS role,
    current_database()::text AS database,
    current_setting('server_version_num')::int / 10000 AS major,
    current_setting('server_encoding') AS encoding,
    (SELECT least(nullif(rolconnlimit, -1), nullif(datconnlimit, -1)) FROM pg_roles, pg_database
        WHERE rolname = session_user AND NOT rolsuper AND datname = current_database()) AS connection_limit,
    pg_is_in_recovery() AS is_standby,
    current_setting('transaction_read_only')::bool AS is_read_only,
    EXISTS (SELECT FROM home) AS has_schema,
    ARRAY(SELECT relname::text FROM used WHERE relname IN ('agent_migrations', 'dbos_migrations'))
        AS version_tables,
    ARRAY(
        SELECT relname::text FROM pg_index JOIN pg_class ON oid = indexrelid
        WHERE relnamespace = (SELECT oid FROM home) AND NOT indisvalid
    ) AS invalid_indexes,
    ARRAY(
        SELECT 'USAGE on the schema' FROM home WHERE NOT has_schema_privilege(oid, 'USAGE')
        UNION ALL
        SELECT verb || ' on ' || relname FROM used, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS verb
        WHERE relkind <> 'S' AND (verb = 'SELECT' OR relname !~ '_migrations$')
            AND NOT has_table_privilege(oid, verb)
        UNION ALL
        SELECT 'USAGE on ' || relname FROM used
        WHERE CASE WHEN relkind = 'S' THEN NOT has_sequence_privilege(oid, 'USAGE') END
        UNION ALL
        SELECT 'EXECUTE on ' || proname FROM pg_proc
        WHERE pronamespace = (SELECT oid FROM home) AND proname ~ '^(agent_|enqueue_workflow$)'
            AND NOT has_function_privilege(oid, 'EXECUTE')
    ) AS missing_rights;
