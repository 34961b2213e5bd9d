"""This replica among the others: the runs that it holds, its heartbeat, and its upkeep."""
