"""Training: the plan, the step, and the driver that repeats, validates and saves it."""
