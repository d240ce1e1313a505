"""The same names as in `tf_optim.legacy.schedules`, since both families are of one Keras."""

from tf_optim.legacy.schedules import *  # noqa: F403
from tf_optim.legacy.schedules import __all__ as __all__
