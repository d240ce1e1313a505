"""The compiled op library, and the backend that calls it."""
