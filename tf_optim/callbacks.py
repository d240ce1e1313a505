"""`tf_optim.keras3.callbacks` or `tf_optim.keras2.callbacks`, following `tf.keras`."""

import sys

from tf_optim._base import front_ends

sys.modules[__name__] = front_ends.current().callbacks
