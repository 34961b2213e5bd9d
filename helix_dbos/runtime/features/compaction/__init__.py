"""Keeping a session within its model's window."""
