"""Loops, conditionals and calls, with derivatives that are again loops, conditionals and calls."""
