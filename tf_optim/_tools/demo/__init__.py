"""The model, data and plots of `tf-optim train`, which the examples and benchmarks share."""

DEFAULT_STEPS = 900
