"""The same names as in `tf_optim.legacy.constraints`, since both families are of one Keras."""

from tf_optim.legacy.constraints import *  # noqa: F403
from tf_optim.legacy.constraints import __all__ as __all__
