"""Storing tokens in batches, and waking the readers of a run."""
