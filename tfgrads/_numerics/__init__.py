"""Pure tensor mathematics, a file per family."""
