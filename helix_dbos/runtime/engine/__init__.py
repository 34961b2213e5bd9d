"""All that knows DBOS: the decorated functions, the queues, and its lifecycle."""
