"""JSON values, and what is built on them: shapes, patches and drafts of a state."""
