"""One step, the same for every front end and every backend."""
