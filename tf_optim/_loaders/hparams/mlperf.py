"""The compliance lines of MLPerf 0.5."""

import json
import time
import traceback
from collections.abc import Mapping
from typing import Any


def log(entries: Mapping[str, Any], caller: traceback.FrameSummary) -> None:
    for key, value in entries.items():
        place = f"({caller.filename}:{caller.lineno})"
        text = json.dumps(value, default=float)
        print(f":::MLPv0.5.0 transformer {time.time():.9f} {place} {key}: {text}", flush=True)
