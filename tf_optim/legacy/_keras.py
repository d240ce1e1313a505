"""Keras 2, which is `tf_keras` beside Keras 3, and `keras` under TensorFlow 2.15."""

import importlib
from typing import Any

from tf_optim._base import front_ends

try:
    keras: Any = importlib.import_module(front_ends.legacy_package())
except ImportError as error:
    raise ImportError(
        "tf_optim.legacy needs Keras 2. Install it in the version of your TensorFlow, as in "
        "`pip install --no-deps 'tf-keras==2.22.*'`."
    ) from error

OptimizerV2: Any = keras.optimizers.legacy.Optimizer
register = keras.utils.register_keras_serializable("tf_optim")
