"""Pure decisions: each takes a session as it stands, and says what to commit or do next."""
