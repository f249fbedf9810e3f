"""Rewards that follow a rule: math, exact answers, choices, format and length."""
