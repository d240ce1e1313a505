"""The same names as in `tf_optim.legacy.addons`, since both families are of one Keras."""

from tf_optim.legacy.addons import *  # noqa: F403
from tf_optim.legacy.addons import __all__ as __all__
