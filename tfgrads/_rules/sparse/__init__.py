"""Rules for sparse tensors. Time and memory follow the stored values."""
