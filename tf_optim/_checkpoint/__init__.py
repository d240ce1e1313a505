"""The saved format, and how saved state finds its variables."""
