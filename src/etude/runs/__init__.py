"""The run folder: checkpoints, samples, metrics, and how they are shown."""
