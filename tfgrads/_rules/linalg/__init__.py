"""Rules for `tf.linalg`."""
