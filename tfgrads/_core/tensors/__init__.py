"""Shapes, broadcasting, precision, selection, sparse gradients and control flow."""
