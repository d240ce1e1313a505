"""A batch as plain descent sees it: the weights and their average, and no state of the rule."""

import dataclasses

from tf_optim._backends.call import Batch
from tf_optim._config.options import Options
from tf_optim._rules import sgd
from tf_optim._state.spec import AVERAGE
from tf_optim._state.variable import VariableState

_RULE = sgd.SGDRule(momentum=0.0, nesterov=False, rate_in_velocity=True)


def batch_for(batch: Batch) -> Batch:
    var_states = [*map(_without_slots, batch.var_states)]
    return Batch(var_states, batch.size, _RULE, Options(seed=batch.options.seed), batch.device)


def _without_slots(var_state: VariableState) -> VariableState:
    changes = {"accumulates": False, "skip_zero_rows": False, "qspecs": {}}
    spec = dataclasses.replace(var_state.spec, kernel=_RULE.kernel(()), **changes)  # type: ignore[arg-type]
    arrays = {name: array for name, array in var_state.arrays.items() if name == AVERAGE}
    return dataclasses.replace(var_state, spec=spec, arrays=arrays)
