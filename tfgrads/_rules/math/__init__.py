"""Rules for the ops of `tf.math`."""
