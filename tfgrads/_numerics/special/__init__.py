"""Special functions and their derivatives, a file per family."""
