"""Block norms, decay and pruning, the pruning callback and the block-sparse layer."""
