"""Which of a module's sets of counters a launch uses. Launches that may run at once must differ."""

import itertools
from functools import lru_cache

from accel_cuda.jit import driver, runtime

COUNTER_SETS = 1 << 12
STREAM_SETS = COUNTER_SETS // 4
_for_streams = itertools.cycle(range(STREAM_SETS))
_for_graphs = itertools.cycle(range(STREAM_SETS, COUNTER_SETS))


def counter_set(stream: int) -> int:
    """Each stream has one, and so has each stream of each graph. `stream` is the current one."""
    return _set_for(stream, driver.capture_id(stream) if runtime.is_capturing() else None)


@lru_cache(STREAM_SETS)
def _set_for(stream: int, capture: int | None) -> int:
    return next(_for_streams if capture is None else _for_graphs)
