"""Declaring a rule, the registry, and the absorbing product."""
