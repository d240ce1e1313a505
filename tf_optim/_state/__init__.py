"""An optimizer's state: its buckets, each variable's arrays, and their stored formats."""
