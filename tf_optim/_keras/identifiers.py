"""Finds a front end's optimizer by its name or its config, as `keras.optimizers` does."""

import operator
import re
from collections.abc import Mapping
from typing import Any

from tf_optim._base import front_ends, spelling
from tf_optim._keras import stock
from tf_optim._keras.optimizer import Optimizer


def classes(package: Any) -> dict[str, Any]:
    """A front end's optimizers. Addons' need their prefix only where another has the same name."""
    names = [*package.__all__, *(f"addons.{name}" for name in package.addons.__all__)]
    public = {name: operator.attrgetter(name)(package) for name in names if name != "Optimizer"}
    found = {n: c for n, c in public.items() if isinstance(c, type) and issubclass(c, Optimizer)}
    taken = set(map(str.lower, found))
    return found | {c.__name__: c for c in found.values() if c.__name__.lower() not in taken}


def classes_in(module: Mapping[str, Any]) -> list[type]:
    """Those that a module itself defines, from its `globals()`."""
    defined = (value for value in module.values() if isinstance(value, type))
    return [cls for cls in defined if cls.__module__ == module["__name__"]]


def plain_name(saved: str) -> str:
    """A class's name within a front end, from the one that it was registered or saved under."""
    name = re.sub(r"^(Custom>|tf_optim>(keras2\.)?|experimental)", "", saved)
    return re.sub(r"^Addons>", "addons.", name)


def is_loss_scaler(name: str) -> bool:
    return plain_name(name).lower().startswith("lossscaleoptimizer")


class Identifiers:
    def __init__(self, front_end: str) -> None:
        self._front_end = front_end

    @property
    def _package(self) -> Any:
        return front_ends.named(self._front_end)

    def get(self, identifier: Any, *, use_legacy_optimizer: bool = False) -> Any:
        """The tf_optim optimizer for a name or a config, like `keras.optimizers.get`.

        `compile(optimizer="adam")` does not call this, and still gives Keras's class.

        Args:
            identifier: A class's name in any letter case, or a result of `serialize`. An optimizer
                is returned as it is.
            use_legacy_optimizer: Takes the class from `tf_optim.legacy`.

        Examples:
            >>> type(tf_optim.get("adamw")) is tf_optim.AdamW
            True
        """
        if use_legacy_optimizer:
            return Identifiers("legacy").get(identifier)
        if isinstance(identifier, str):
            return self._class_named(identifier, None)()
        if isinstance(identifier, Mapping):
            return self.deserialize(identifier)
        return self._package.Optimizer._keras.optimizers.get(identifier)

    def serialize(self, optimizer: Any, **format: Any) -> Any:
        """An optimizer's class and config, as a dict that `deserialize` takes.

        Args:
            optimizer: Ours or a stock one.
            **format: Passed to `keras.optimizers.serialize`.
        """
        return self._package.Optimizer._keras.optimizers.serialize(optimizer, **format)

    def deserialize(
        self,
        config: Mapping[str, Any],
        custom_objects: Any = None,
        use_legacy_format: bool = False,
        *,
        use_legacy_optimizer: bool = False,
    ) -> Any:
        """Creates an optimizer from its class and config. A stock class gives way to ours.

        Args:
            config: A dict with "class_name" and "config".
            custom_objects: Maps names to your own classes and functions.
            use_legacy_format: Has no effect, since both of Keras's formats are read.
            use_legacy_optimizer: Takes the class from `tf_optim.legacy`.

        Examples:
            >>> stock = tf_optim.serialize(keras.optimizers.SGD(momentum=0.5))
            >>> type(tf_optim.deserialize(stock)) is tf_optim.SGD
            True
        """
        if use_legacy_optimizer:
            return Identifiers("legacy").deserialize(config, custom_objects)
        if not (isinstance(config, Mapping) and {"class_name", "config"} <= config.keys()):
            raise ValueError(
                f'Expected a dict with "class_name" and "config". Got: {config!r:.200}'
            )
        name, values = config["class_name"], dict(config["config"])
        if "weight_decay_rate" in values and plain_name(name) == "AdamWeightDecay":
            # Hugging Face's class, which corrects the bias.
            values["weight_decay"], name = values.pop("weight_decay_rate"), "AdamW"
        elif name not in (custom_objects or ()):
            name = config.get("registered_name") or name
        return self._class_named(name, custom_objects).from_config(values, custom_objects)

    def _class_named(self, name: str, custom_objects: Any) -> Any:
        found = self._package.Optimizer._registered_object(name, custom_objects)
        # Both of tf_keras's families share one registry, where Addons' names are `legacy`'s.
        is_alias = name.startswith("Addons>") and found and found.__module__.startswith("tf_optim.")
        if found is not None and not is_alias and not stock.is_stock(found):
            return found
        if is_loss_scaler(name):
            return self._package.LossScaleOptimizer
        known = classes(self._package)
        return known[spelling.find("optimizer", plain_name(name), known)]
