"""Everything that talks to Postgres. `sql/schema.sql` describes the tables, and the queries are beside it."""
