"""The queries behind the inspector."""
