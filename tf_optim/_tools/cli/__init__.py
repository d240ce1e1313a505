"""The `tf-optim` command: one module for each subcommand."""
