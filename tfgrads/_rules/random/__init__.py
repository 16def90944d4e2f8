"""Rules for the samplers."""
