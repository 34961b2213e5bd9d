"""A session as data, and the commits that change it. Nothing here does any I/O."""
