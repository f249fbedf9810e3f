"""The run folder and what the user sees: config, metrics, samples, checkpoints, progress."""
