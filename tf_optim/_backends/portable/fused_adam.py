"""Plain Adam through TensorFlow's own fused op, which needs no temporary arrays.

That op computes 1 - beta in the variable's dtype, and float32 has too few digits for 1 - beta_2. So
there it is given a beta_2 of 1, which leaves `v` alone, and `v` is updated before it.
"""

import tensorflow as tf

from tf_optim._backends.portable.work import Work
from tf_optim._base import scalars
from tf_optim._rules.adam import AdamRule

Pairs = list[tuple[Work, tf.Tensor]]  # with the clipped gradient


def update_some(pairs: Pairs) -> Pairs:
    """Returns those that it leaves to the general update."""
    plain = [pair for pair in pairs if _suits(pair[0])]
    if not plain:
        return pairs
    # At a learning rate of 0 the weights keep their bits, whatever the gradient is.
    any_stands = tf.reduce_any(scalars.equal(plain[0][0].call.settings.learning_rate, 0))
    weights = [work.var_state.variable for work, _ in plain]
    before = tf.cond(
        any_stands,
        lambda: [*map(tf.convert_to_tensor, weights)],
        # These are never touched. XLA, which may be handed this trace, needs the same shapes.
        lambda: [
            tf.raw_ops.Empty(shape=tf.constant(list(w.shape), tf.int32), dtype=w.dtype)
            for w in weights
        ],
    )
    for pair in plain:
        _update(*pair)

    def restore() -> None:
        for (work, _), weight, old in zip(plain, weights, tf.nest.flatten(before), strict=True):
            weight.assign(tf.where(work.moving, weight, old), read_value=False)

    scalars.when(any_stands, restore)
    return [pair for pair in pairs if not _suits(pair[0])]


def _suits(work: Work) -> bool:
    """Every element of the variable steps, and nothing is rounded."""
    spec, rule = work.spec, work.batch.rule
    if type(rule) is not AdamRule or rule.amsgrad or not scalars.is_zero(rule.clip_sigma):
        return False
    is_exact = spec.dtype == work.dtype and spec.state_dtype == "float32" and not spec.is_complex
    return type(work) is Work and work.active is None and is_exact and not spec.rowwise


def _update(work: Work, g: tf.Tensor) -> None:
    settings, c = work.call.settings, work.call.coefficients
    weight, m, v = work.var_state.variable, *(work.var_state.arrays[name] for name in "mv")
    zero, beta_2 = work.value(0.0), work.value(1 - c.one_minus_beta_2)
    if work.dtype == tf.float32:
        rate, beta_2 = work.value(c.one_minus_beta_2), work.value(1.0)
        tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=-rate, delta=g * g - v)
    if not scalars.is_zero(work.own(settings.weight_decay)):
        weight.assign_sub(weight * work.decay(), read_value=False)
    tf.raw_ops.ResourceApplyAdam(
        var=weight.handle,
        m=m.handle,
        v=v.handle,
        beta1_power=zero,
        beta2_power=zero,
        lr=work.value(c.alpha),
        beta1=work.value(1 - c.one_minus_beta_1),
        beta2=beta_2,
        epsilon=work.value(c.epsilon),
        grad=g,
    )
