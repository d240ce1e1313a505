"""Adam and AMSGrad."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Unpack

import tensorflow as tf

from tf_optim._base import checks
from tf_optim._base.scalars import Scalar, is_zero
from tf_optim._config.arguments import Arguments, ArgumentsBesideDecay, LearningRate, Live
from tf_optim._rules import moments
from tf_optim._rules.base import (
    Constructor,
    Kernel,
    Rule,
    SquaresRule,
    Tensors,
    Update,
    clamp,
    corrected_root,
    lerp,
)


class Coefficients(NamedTuple):
    alpha: Scalar
    one_minus_beta_1: Scalar
    one_minus_beta_2: Scalar
    epsilon: Scalar
    clip_sigma: Scalar


@dataclasses.dataclass(frozen=True)
class AdamRule(SquaresRule, moments.MomentRule):
    """At update t, with gradient g and weights p:

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        p -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    As in Keras, and unlike the paper and PyTorch, epsilon is added before the bias correction.
    The state is `m` and `v`: 8 bytes per parameter, 4 in bfloat16 and 2.02 in int8.

    Args:
        beta_1: The decay of the mean.
        beta_2: The decay of the mean square.
        epsilon: Keeps the denominator from 0.
        amsgrad: Divides by the root of `vhat`, the largest `v` so far (arXiv:1904.09237). It takes
            4 more bytes per parameter.
        clip_sigma: Clamps the g that enters `m` to this many times `sqrt(v)`. 0 is off.
        bias_correction: False leaves out the factor with the powers of t.
        adaptive_epsilon: Adds epsilon after the bias correction, as the paper and PyTorch do.
    """

    family = "adam"

    amsgrad: bool
    clip_sigma: Any
    bias_correction: bool
    adaptive_epsilon: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("amsgrad", checks.flag)
        self._check("clip_sigma", checks.hyperparameter, at_least=0)
        self._check("bias_correction", checks.flag)
        self._check("adaptive_epsilon", checks.flag)

    def kernel(self, shape: tuple[int, ...]) -> Kernel:
        if self.amsgrad:
            return Kernel("amsgrad", moments.AMSGRAD_SLOTS, Coefficients._fields)
        return Kernel("adam", moments.SLOTS, Coefficients._fields)

    def coefficients(self, now: Update) -> Coefficients:
        beta_1, beta_2 = now.setting("beta_1"), now.setting("beta_2")
        alpha, epsilon = now.learning_rate, now.setting("epsilon")
        if self.bias_correction:
            root = corrected_root(beta_2, now.t)
            alpha = alpha * (root / (1 - beta_1**now.t))
            if self.adaptive_epsilon:
                epsilon = epsilon * root
        return Coefficients(alpha, 1 - beta_1, 1 - beta_2, epsilon, now.setting("clip_sigma"))

    def step_with(
        self, c: Coefficients, g: tf.Tensor, square: tf.Tensor, p: tf.Tensor, slots: Tensors
    ) -> tf.Tensor:
        v = slots["v"] = lerp(slots["v"], square, c.one_minus_beta_2)
        if not is_zero(self.clip_sigma):
            g = tf.where(tf.not_equal(c.clip_sigma, 0), clamp(g, c.clip_sigma * tf.sqrt(v)), g)
        m = slots["m"] = lerp(slots["m"], g, c.one_minus_beta_1)
        if self.amsgrad:
            v = slots["vhat"] = tf.maximum(v, slots["vhat"])
        return p - c.alpha * m / (tf.sqrt(v) + c.epsilon)


class Adam(Constructor):
    """Adam, in place of `keras.optimizers.Adam`.

    Examples:
        >>> model.compile(tf_optim.Adam(3e-4, global_clipnorm=1.0, use_ema=True), "mse")

    References:
        - Kingma and Ba 2014, Adam: A Method for Stochastic Optimization. arXiv:1412.6980
    """

    _rule: ClassVar[type[Rule]] = AdamRule

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        amsgrad: bool = False,
        *more: Any,
        clip_sigma: Live = 0.0,
        bias_correction: bool = True,
        adaptive_epsilon: bool = False,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())


class AdamW(Adam):
    """Adam with decoupled weight decay, in place of `keras.optimizers.AdamW`.

    Args:
        weight_decay: Before Adam's step, `p -= lr * weight_decay * p`.

    Examples:
        >>> no_decay = tf_optim.norms_and_biases(model)
        >>> optimizer = tf_optim.AdamW(1e-3, 0.01, exclude_from_weight_decay=no_decay)
        >>> model.compile(optimizer, "mse")

    References:
        - Loshchilov and Hutter 2017, Decoupled Weight Decay Regularization. arXiv:1711.05101
    """

    _required = ("weight_decay",)

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        weight_decay: Live = 0.004,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-7,
        amsgrad: bool = False,
        *more: Any,
        clip_sigma: Live = 0.0,
        bias_correction: bool = True,
        adaptive_epsilon: bool = False,
        **options: Unpack[ArgumentsBesideDecay],
    ) -> None:
        self._construct(locals())


class LazyAdam(Adam):
    """Adam that updates only the rows in a sparse gradient, for large embeddings.

    It is `Adam` with `lazy=True` and a smaller `epsilon`.

    Examples:
        >>> table = tf.Variable(tf.ones([4, 1]))
        >>> gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([2]))
        >>> _ = tf_optim.LazyAdam(0.5).apply_gradients([(gradient, table)])
        >>> table.numpy().round(2).ravel().tolist()
        [1.0, 1.0, 0.5, 1.0]

    References:
        - Kingma and Ba 2014, Adam: A Method for Stochastic Optimization. arXiv:1412.6980
    """

    _defaults = {"lazy": True}

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-8,
        amsgrad: bool = False,
        *more: Any,
        clip_sigma: Live = 0.0,
        bias_correction: bool = True,
        adaptive_epsilon: bool = False,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())


class MultistepAdam(Adam):
    """tensor2tensor's Adam over accumulated gradients. Its `n` is `gradient_accumulation_steps`.

    Args:
        gradient_accumulation_steps: Updates once in this many calls, with their mean gradient.

    Examples:
        >>> model.compile(tf_optim.MultistepAdam(gradient_accumulation_steps=8), "mse")

    References:
        - Kingma and Ba 2014, Adam: A Method for Stochastic Optimization. arXiv:1412.6980
    """

    _defaults = {"gradient_accumulation_steps": 1}

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-8,
        amsgrad: bool = False,
        *more: Any,
        clip_sigma: Live = 0.0,
        bias_correction: bool = True,
        adaptive_epsilon: bool = False,
        **options: Unpack[Arguments],
    ) -> None:
        self._construct(locals())


class AdamWeightDecay(Adam):
    """The Adam of BERT and Mesh TensorFlow: decoupled decay, and no bias correction.

    Args:
        weight_decay: Before Adam's step, `p -= lr * weight_decay * p`.

    Examples:
        >>> optimizer = tf_optim.AdamWeightDecay(2e-5, 0.01, exclude_from_weight_decay=["bias"])
        >>> model.compile(optimizer, "mse")

    References:
        - Devlin et al. 2018, BERT: Pre-training of Deep Bidirectional Transformers for Language
          Understanding. arXiv:1810.04805
    """

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        weight_decay: Live | None = 0.0,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-6,
        amsgrad: bool = False,
        *more: Any,
        clip_sigma: Live = 0.0,
        bias_correction: bool = False,
        adaptive_epsilon: bool = False,
        **options: Unpack[ArgumentsBesideDecay],
    ) -> None:
        self._construct(locals())


class BlocksparseAdam(Adam):
    """The Adam of OpenAI's blocksparse. `fp16=True` is `state_dtype="bfloat16"`.

    Args:
        fp16: Keeps the moments in bfloat16.

    Examples:
        >>> model.compile(tf_optim.BlocksparseAdam(3e-4, clip_sigma=3.0, fp16=True), "mse")

    References:
        - Gray, Radford and Kingma 2017, GPU Kernels for Block-Sparse Weights.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: Live = 1e-8,
        amsgrad: bool = False,
        *more: Any,
        clip_sigma: Live = 0.0,
        bias_correction: bool = True,
        adaptive_epsilon: bool = False,
        fp16: bool = False,
        **options: Unpack[Arguments],
    ) -> None:
        if (
            checks.flag("fp16", fp16)
            and options.setdefault("state_dtype", "bfloat16") != "bfloat16"
        ):
            raise ValueError(f"`fp16=True` conflicts with state_dtype={options['state_dtype']!r}.")
        self._construct(locals())
