"""Tasks that last under a millisecond, which is less than a thread may wait for a busy core."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor


class TaskGroup:
    """Calls `function` with each task index, on the threads of `executor` and then on the caller's.

    The caller takes the tasks that no thread has started, so it never waits for a thread to wake.

    Parameters
    ----------
    function : callable
    task_count : int
    executor : Executor
        A pool of at least `thread_count` - 1 threads.
    thread_count : int
        The number of threads, including the caller's. With 1, the tasks run in `wait_for_tasks`.
    """

    def __init__(
        self,
        function: Callable[[int], None],
        task_count: int,
        executor: Executor,
        thread_count: int,
    ) -> None:
        self._function, self._pending = function, deque(range(task_count))
        helper_count = min(thread_count, task_count) - 1
        # From opposite ends, so that a thread usually gets the same data as in the last group.
        self._futures = [
            executor.submit(self._run_pending, self._pending.pop) for _ in range(helper_count)
        ]

    def wait_for_tasks(self) -> None:
        """Return when all tasks have run, or raise the error of one."""
        self._run_pending(self._pending.popleft)
        for future in self._futures:
            if not future.cancel():
                future.result()

    def _run_pending(self, pop_index: Callable[[], int]) -> None:
        while True:
            try:
                index = pop_index()
            except IndexError:
                return
            try:
                self._function(index)
            except BaseException:
                self._pending.clear()  # so that Ctrl-C does not wait for them
                raise
