"""Taking the calls of a reply to their results. Each kind of tool has an executor."""
