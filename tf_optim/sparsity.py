"""`tf_optim.keras3.sparsity` or `tf_optim.keras2.sparsity`, following `tf.keras`."""

import sys

from tf_optim._base import front_ends

sys.modules[__name__] = front_ends.current().sparsity
