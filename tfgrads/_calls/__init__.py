"""A user's function and its arguments: checks, structures, closures, recording."""

# Importing the switch declares the ops' records, which hold with the rules off too.
import tfgrads._switch  # noqa: F401
