"""The same names as in `tf_optim.legacy.layers`, since both families are of one Keras."""

from tf_optim.legacy.layers import *  # noqa: F403
from tf_optim.legacy.layers import __all__ as __all__
