"""The agent loop: the runner, the step and the model call."""
