"""What is known of an op: its record, its bounds, one step of it, and its rows side by side."""
