"""Seeded whole jobs. Each runs in two ways, which must agree after every action."""
