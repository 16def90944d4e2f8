"""Finding which derivatives can be other than zero, and computing only those."""
