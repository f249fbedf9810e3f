"""From episodes and losses to gradients, and an optimiser step."""
