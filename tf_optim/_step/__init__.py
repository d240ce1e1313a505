"""One step, the same for both front ends and both backends."""
