"""Callbacks for `fit`, without a Keras base class."""
