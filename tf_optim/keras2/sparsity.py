"""The same names as in `tf_optim.legacy.sparsity`, since both families are of one Keras."""

from tf_optim.legacy.sparsity import *  # noqa: F403
from tf_optim.legacy.sparsity import __all__ as __all__
