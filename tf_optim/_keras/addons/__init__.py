"""The classes of `tf_optim.addons`, without a Keras base class."""
