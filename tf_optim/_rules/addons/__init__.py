"""The algorithms of TensorFlow Addons, with its arguments."""
