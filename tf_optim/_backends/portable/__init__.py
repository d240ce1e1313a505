"""The step in stock TensorFlow ops, on the same state as the native one."""
