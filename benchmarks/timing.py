"""Wall-clock timing of calls in the current process."""

import statistics
import time
from collections.abc import Callable


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    return statistics.median(measure_seconds(function) for _ in range(repeats))
