"""The record, saved beside the state, of what that state is.

docs/saving.md specifies it. A reader must accept every earlier FORMAT_VERSION.
"""

import json
from collections.abc import Sequence
from typing import Any

from tf_optim._rules.base import Rule
from tf_optim._state.layout import Layout

FORMAT_VERSION = 1

Manifest = dict[str, Any]


def describe(rule: Rule, layouts: Sequence[Layout] | None) -> Manifest:
    """`layouts` is None before the optimizer is built."""
    variables = None if layouts is None else [_describe_one(layout) for layout in layouts]
    scalars = {name: list(value.shape) for name, value in rule.initial_scalars(1.0).items()}
    return {
        "format": FORMAT_VERSION,
        "family": rule.family,
        "tuner": scalars,
        "variables": variables,
    }


def _describe_one(layout: Layout) -> dict[str, Any]:
    arrays = {name: f"{a.dtype.name}{list(a.shape)}" for name, a in layout.arrays.items()}
    entry = {"shape": list(layout.shape), "arrays": arrays}
    if layout.gate_block:
        entry["gate_block"] = list(layout.gate_block)
    if layout.state_dtype == "int8" and layout.kernel.slots:
        entry["int8_runs"] = [layout.geometry.cols, layout.geometry.run]
    return entry


def dumps(manifest: Manifest) -> str:
    return json.dumps(manifest, separators=(",", ":"))


def check_version(version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The saved optimizer state has format version {version}, but this tf_optim reads "
            f"version {FORMAT_VERSION}. Upgrade tf_optim to load it."
        )


def loads(text: str | bytes) -> Manifest:
    try:
        manifest = json.loads(text)
        version = manifest["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The saved optimizer state has a damaged manifest: {error!r}") from None
    check_version(version)
    return manifest


def difference(saved: Manifest, current: Manifest, paths: Sequence[str]) -> str | None:
    """The first way in which two manifests of one family differ. One that is not built fits."""
    if saved["tuner"] != current["tuner"]:
        return f"its tuner has the shapes {saved['tuner']}, but needs {current['tuner']}"
    if saved["variables"] is None or current["variables"] is None:
        return None
    if len(saved["variables"]) != len(paths):
        return f"it is for {len(saved['variables'])} variables, but the optimizer has {len(paths)}"
    for old, new, path in zip(saved["variables"], current["variables"], paths, strict=True):
        for key, label in (
            ("shape", "the shape"),
            ("arrays", "the state format (see `state_dtype`; uint8 is 'int8')"),
            ("gate_block", "the `gate_block`"),
            ("int8_runs", "the int8 grouping, which follows `lazy` and gates,"),
        ):
            if old.get(key) != new.get(key):
                return f"for '{path}' {label} was {old.get(key)}, but is now {new.get(key)}"
    return None
