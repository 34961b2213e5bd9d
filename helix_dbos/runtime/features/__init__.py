"""What plugs into a run. The step imports none of it; `wiring.py` lists it."""
