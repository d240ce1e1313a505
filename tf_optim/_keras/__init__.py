"""Keras-facing classes, written once. Each front end combines them with its own base classes."""
