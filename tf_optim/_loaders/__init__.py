"""Optimizers from configs, hparams and stock optimizers."""
