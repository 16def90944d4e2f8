"""The machinery that rules and functions are written with."""
