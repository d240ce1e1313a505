"""What happens when a subclass overrides a member of the stock base class.

Each member is in exactly one of these sets, and a test fails when Keras gains one that is in none.
"""

from typing import NamedTuple


class Points(NamedTuple):
    called: frozenset[str]  # as in stock, with the fused step
    hooks: frozenset[str]  # as in stock, on the hooks backend
    before_step: frozenset[str]  # as in stock, and they see the gradients, which must be unscaled
    python_rule: frozenset[str]  # only a rule that is written in Python reaches them
    refused: frozenset[str]  # the fused step does their work, and cannot call them

    @property
    def all(self) -> frozenset[str]:
        return frozenset().union(*self)


def _points(**names: str) -> Points:
    return Points(**{kind: frozenset(text.split()) for kind, text in names.items()})


KERAS3 = _points(
    called="""
        __init__ __setattr__ apply_gradients build exclude_from_weight_decay variables set_weights
        finalize_variable_values from_config get_config learning_rate load_own_variables
        save_own_variables scale_loss stateless_apply _get_current_learning_rate _use_weight_decay
        _check_super_called _obj_type _track_variable _untrack_variable _var_key
    """,
    hooks="update_step _backend_update_step _apply_weight_decay _clip_gradients _clip_by_norm",
    before_step="apply _backend_apply_gradients",
    python_rule="""
        add_variable add_variable_from_reference add_optimizer_variables
        assign assign_add assign_sub _get_variable_index
    """,
    refused="""
        iterations _all_reduce_sum_gradients _backend_increment_gradient_accumulators
        _backend_maybe_overwrite_model_variables _backend_reset_gradient_accumulators
        _check_variables_are_known _distributed_tf_update_step _filter_empty_gradients
        _is_excluded_from_weight_decay _overwrite_model_variables_with_average_value
        _overwrite_variable_with_gradient _overwrite_variables_directly_with_gradients
        _update_model_variables_moving_average
    """,
)

KERAS2 = _points(
    called="""
        __init__ build compute_gradients exclude_from_weight_decay finalize_variable_values
        from_config get_config learning_rate load_own_variables lr minimize save_own_variables
        set_weights variables _build_index_dict _build_learning_rate _process_kwargs
        _serialize_hyperparameter _use_weight_decay _var_key
    """,
    hooks="update_step _update_step _apply_weight_decay _clip_gradients",
    before_step="apply_gradients aggregate_gradients",
    python_rule="add_variable add_variable_from_reference",
    refused="""
        iterations _compute_current_learning_rate _create_iteration_variable
        _create_or_restore_slot_variable _deduplicate_sparse_grad _distributed_apply_gradients_fn
        _internal_apply_gradients _overwrite_model_variables_with_average_value _trackable_children
        _update_model_variables_moving_average _update_step_xla
    """,
)

V2 = _points(
    called="""
        __init__ __deepcopy__ __dir__ __getattribute__ __setattr__ from_config get_config
        get_gradients get_slot_names get_updates get_weights minimize set_weights variables weights
        _assert_valid_dtypes _call_if_callable _compute_gradients _create_all_weights _create_hypers
        _create_slots _get_gradients _init_set_name _serialize_hyperparameter _set_hyper
        _transform_loss _valid_dtypes _fallback_apply_state
        _distribution_strategy_scope _HAS_AGGREGATE_GRAD
    """,
    hooks="""
        _resource_apply_dense _resource_apply_sparse _resource_apply_sparse_duplicate_indices
        _prepare _prepare_local _decayed_lr _transform_gradients
    """,
    before_step="apply_gradients _aggregate_gradients _transform_unaggregated_gradients",
    python_rule="""
        add_slot add_weight get_slot _get_hyper _resource_scatter_add _resource_scatter_update
    """,
    refused="""
        iterations clipnorm clipvalue global_clipnorm _create_or_restore_slot_variable
        _create_slots_for_sharded_variables _distributed_apply _restore_slot_variable
        _dense_apply_args _sparse_apply_args
    """,
)


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("tf_optim.")


def overridden(cls: type, points: Points) -> list[str]:
    """The members that `cls` gets from neither tf_optim's classes nor their bases."""
    inherited = {ancestor for base in filter(is_ours, cls.__mro__) for ancestor in base.__mro__}
    owners = {n: next((b for b in cls.__mro__ if n in vars(b)), object) for n in sorted(points.all)}
    return [name for name, owner in owners.items() if owner not in inherited]


def check(cls: type, points: Points, has_rule: bool) -> None:
    names = overridden(cls, points)
    for name in points.refused.intersection(names):
        raise TypeError(
            f"{cls.__name__} overrides `{name}`, which tf_optim cannot call: its fused step does "
            "that work. Remove the override, or keep the stock base class."
        )
    if has_rule:
        for name in points.python_rule.intersection(names):
            raise TypeError(
                f"{cls.__name__} overrides `{name}`, which a built-in rule does not call. Derive "
                "from `tf_optim.Optimizer`, and write the update in Python."
            )
