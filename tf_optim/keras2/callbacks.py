"""The same names as in `tf_optim.legacy.callbacks`, since both families are of one Keras."""

from tf_optim.legacy.callbacks import *  # noqa: F403
from tf_optim.legacy.callbacks import __all__ as __all__
