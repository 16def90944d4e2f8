"""Functions that users call by name, each with a gradient of its own."""
