"""What the user asked for, as checked values."""
