"""Companions: named children that work in the background and last across their parent's turns."""
