"""Dense linear algebra on batches of matrices, which fill the last two axes."""
