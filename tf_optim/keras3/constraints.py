"""Weight constraints: Euclidean projections onto norm balls."""

import keras

from tf_optim._keras import constraints as _shared
from tf_optim.keras3._optimizer import register as _register

__all__ = ["L1Ball", "L2Ball", "LInfBall"]


@_register
class L1Ball(_shared.L1Ball, keras.constraints.Constraint): ...


@_register
class L2Ball(_shared.L2Ball, keras.constraints.Constraint): ...


@_register
class LInfBall(_shared.LInfBall, keras.constraints.Constraint): ...
