"""What passes over memory: the native ops, stock ops, or a subclass's methods."""
