"""Rules for the ops that move, copy and select elements."""
