"""Rules for whole functions, which TensorFlow and Keras write in Python."""
