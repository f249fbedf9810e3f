"""Training: the plan, the step, and the loop that repeats, validates and saves it."""
