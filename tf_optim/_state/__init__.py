"""A variable's arrays, and how they are saved, matched and migrated."""
