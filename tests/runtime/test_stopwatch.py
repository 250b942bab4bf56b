from numba.core.compiler_lock import global_compiler_lock

from rankbench.runtime import stopwatch
from rankbench.runtime.stopwatch import Stopwatch


def test_stopwatch_excludes_pauses_and_compilation(monkeypatch):
    now = [0]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now[0])
    with Stopwatch() as watch:
        now[0] += 1
        with watch.pause_timer():
            now[0] += 10
        with global_compiler_lock, watch.pause_timer():
            now[0] += 100
        with global_compiler_lock:
            now[0] += 1000
        now[0] += 2
    assert watch.seconds == 3
