"""Checks, names and scalars, which everything else builds on."""
