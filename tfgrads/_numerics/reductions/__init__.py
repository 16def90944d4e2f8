"""Products, norms and recurrences, right at zeros and past a dtype's range."""
