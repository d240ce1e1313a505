"""What passes over memory: the native ops, stock ops, or the hooks of a subclass."""
