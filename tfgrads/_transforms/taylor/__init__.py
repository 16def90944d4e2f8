"""Taylor mode: pushing all the derivatives along a direction forward at once."""
