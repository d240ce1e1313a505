"""Each member of a stock base class is honoured or refused. A new Keras shows up here."""

import inspect

import pytest

from tests.harness import stock_family
from tests.keras.subclasses import trained, variables_of


def stock_base(front, keras):
    return stock_family(front).Optimizer


def members_of(base):
    """Public or not, since people override both. Trackable's are TensorFlow's business."""
    owners = [cls for cls in base.__mro__ if "optimizer" in cls.__module__]
    return {
        name
        for cls in owners
        for name, value in vars(cls).items()
        if inspect.isroutine(value) or isinstance(value, property)
    }


def overriding(base, name, calls):
    inherited = inspect.getattr_static(base, name, None)

    def method(self, *args, **kwargs):
        calls.append(name)
        found = getattr(super(cls, self), name)
        return found if isinstance(inherited, property) else found(*args, **kwargs)

    member = property(method) if isinstance(inherited, property) else method
    cls = type("Mine", (base,), {name: member})
    return cls


def test_every_stock_member_has_its_place(front, front_end, keras):
    points = front_end.Optimizer._points
    assert members_of(stock_base(front, keras)) <= points.all
    assert sum(map(len, points)) == len(points.all)


def test_an_override_that_cannot_be_called_is_refused_by_name(front_end):
    points = front_end.Optimizer._points
    for name in points.refused | points.python_rule:
        with pytest.raises(TypeError, match=f"overrides `{name}`"):
            overriding(front_end.Adam, name, [])()


def test_whatever_a_stock_step_calls_ours_calls_too(front, front_end, keras):
    def is_called(base, name):
        calls = []
        try:
            cls = overriding(base, name, calls)
            optimizer = cls(
                0.1, clipnorm=1.0, **({"weight_decay": 0.1} if front != "legacy" else {})
            )
        finally:
            calls.clear()
        trained(optimizer, variables_of(front), [0])
        return bool(calls)

    points = front_end.Optimizer._points
    stock = stock_family(front).Adam
    names = members_of(stock_base(front, keras)) - points.refused - points.python_rule
    names = [name for name in sorted(names) if not name.startswith("__")]
    called = [name for name in names if is_called(stock, name)]
    assert len(called) > 10
    assert [name for name in called if not is_called(front_end.Adam, name)] == []
