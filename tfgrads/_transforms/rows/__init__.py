"""Computing many rows at once: the backward passes of a matrix, directions, or examples."""
