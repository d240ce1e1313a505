"""What Addons' optimizers take beyond the arguments that they list."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import tensorflow as tf

from tf_optim._base import checks, scalars, views
from tf_optim._config import grouping
from tf_optim._keras.optimizer import Optimizer

NAMESPACE = "addons."
_OUTPUT_INDEX = re.compile(r"(?<!\(\?):0(?=$|[$|)])")  # which ends a name, and is not in a path


def register(keras: Any, classes: Iterable[type]) -> None:
    """Each also answers to its name in Addons' files, unless Addons' own class does."""
    for cls in (each for each in classes if hasattr(each, "get_config")):
        keras.utils.register_keras_serializable("tf_optim", NAMESPACE + cls.__name__)(cls)
        keras.utils.get_custom_objects().setdefault(f"Addons>{cls.__name__}", cls)


def _without_output_index(name: str, part: Any) -> Any:
    if name == "exclude_from_weight_decay" and grouping.holds_variables(part):
        return part
    if grouping.holds_variables(part):
        return grouping.Match(part).as_patterns()[0]
    return _OUTPUT_INDEX.sub("$", checks.regex(name, part))


class Addon(Optimizer):
    """Comes before an adapter's optimizer."""

    _namespace: ClassVar[str] = NAMESPACE
    _trailing: ClassVar[Any] = ()

    def _as_in_family(self, given: dict[str, Any]) -> dict[str, Any]:
        options = given["options"]
        if "lr" in options:
            given["learning_rate"] = options.pop("lr")
        if given.get("epsilon", True) is None or scalars.is_zero(given.get("epsilon")):
            given["epsilon"] = self._keras.backend.epsilon()
        for name in ("learning_rate", "weight_decay"):
            if isinstance(given.get(name), Mapping):
                given[name] = self._deserialize_schedule(given[name], None)
        for holder in (given, options):
            for name in ("exclude_from_weight_decay", "exclude_from_layer_adaptation"):
                if holder.get(name) is not None:
                    is_list = isinstance(holder[name], list | tuple)
                    parts = holder[name] if is_list else checks.regexes(name, holder[name])
                    holder[name] = [_without_output_index(name, part) for part in parts]
        return given


class ChosenDecay(Addon):
    """Lets one call say which variables decay."""

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        decay_var_list: Iterable[Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Takes one step. If `decay_var_list` has variables, they decay and no others."""
        named = {"name": name} if self._front_end == "legacy" else {}
        scope = tf.name_scope(name) if name and not named else contextlib.nullcontext()
        with scope:
            bound = self._decaying(decay_var_list)
            return super(ChosenDecay, bound).apply_gradients(grads_and_vars, **named, **kwargs)  # type: ignore[misc]

    def _decaying(self, variables: Iterable[Any] | None) -> Self:
        keys = frozenset(map(views.key_of, variables or ()))
        return self._bind(decayed=keys) if keys else self
