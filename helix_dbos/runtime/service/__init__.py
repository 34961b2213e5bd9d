"""The verbs, free of any transport. `Helix`, the routes and the command line all call these."""
