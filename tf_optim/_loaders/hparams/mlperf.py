"""The compliance lines of MLPerf 0.5."""

import json
import time
from collections.abc import Mapping
from typing import Any

_PLACE = "(tf_optim/from_hparams:1)"  # the format wants a file and a line


def log(entries: Mapping[str, Any]) -> None:
    for key, value in entries.items():
        text = json.dumps(value, default=float)
        print(f":::MLPv0.5.0 transformer {time.time():.9f} {_PLACE} {key}: {text}", flush=True)
