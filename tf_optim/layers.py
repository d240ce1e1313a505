"""`tf_optim.keras3.layers` or `tf_optim.keras2.layers`, following `tf.keras`."""

import sys

from tf_optim._base import front_ends

sys.modules[__name__] = front_ends.current().layers
