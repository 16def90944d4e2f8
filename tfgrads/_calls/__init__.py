"""A user's function and its arguments: checks, structures, closures, recording."""
