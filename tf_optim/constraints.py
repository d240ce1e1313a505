"""`tf_optim.keras3.constraints` or `tf_optim.keras2.constraints`, following `tf.keras`."""

import sys

from tf_optim._base import front_ends

sys.modules[__name__] = front_ends.current().constraints
