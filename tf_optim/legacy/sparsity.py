"""Block norms, pruning and block-sparse layers, for tf_keras."""

from tf_optim._sparsity import callback, layer
from tf_optim._sparsity.functions import block_norms, group_lasso_decay, prune
from tf_optim.legacy._keras import keras, register

__all__ = ["BlockSparseDense", "Pruning", "block_norms", "group_lasso_decay", "prune"]


class Pruning(callback.Pruning, keras.callbacks.Callback):
    __doc__ = callback.DOC


@register
class BlockSparseDense(layer.BlockSparseDense, keras.layers.Layer):
    __doc__ = layer.DOC
    _keras = keras
    _no_autocast = {"experimental_autocast": False}
