"""Models, batches, sampling and updates. Knows no method."""
