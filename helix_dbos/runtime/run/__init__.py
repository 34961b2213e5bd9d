"""What a run has while this process holds it: its journal, its scope and its stages."""
