"""Inverses of distribution functions, with every derivative."""
