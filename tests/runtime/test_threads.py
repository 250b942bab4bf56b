"""BLAS has one thread within a pool's tasks, and no error leaves it so."""

import threading

import numpy as np
import pytest
from finished_runs import get_dataset
from scripted_runs import inline_executor, workspace  # noqa: F401
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from rankbench import Ranker
from rankbench.data.splits import split_dataset
from rankbench.evaluation import top_k
from rankbench.evaluation.candidates import Candidates
from rankbench.evaluation.evaluate import evaluate
from rankbench.runtime import threads
from rankbench.spec.split import SplitSpec


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_blas_threads():
    import scipy.linalg  # noqa: F401  # it loads a second BLAS

    with threadpool_limits(2, "blas"):
        yield


@pytest.mark.parametrize("function", [evaluate, top_k.compute_top_k])
def test_an_error_between_score_blocks_keeps_no_blas_limit(monkeypatch, function):
    class Records(Ranker):
        def fit(self, train, context):
            pass

        def score(self, users):
            seen.append(get_blas_thread_counts())
            return np.zeros((len(users), len(holdout.train.item_ids)))

    def raise_error(*_):
        raise OSError("The listener failed.")

    seen, holdout = [], split_dataset(get_dataset(), SplitSpec(), validate=False)[0].final
    monkeypatch.setattr(top_k, "require_list_memory", raise_error)
    candidates, item_count = Candidates.from_holdout(holdout), len(holdout.train.item_ids)
    arguments = {
        evaluate: (holdout, ["auc"], 2),
        top_k.compute_top_k: (holdout.users, candidates, item_count, 5, 2),
    }
    options = {"progress": raise_error} if function is evaluate else {"keep_ties": True}
    with pytest.raises(OSError, match="listener") as error:  # its traceback keeps the generator
        function(Records(), *arguments[function], **options)
    assert error.traceback
    assert (seen[0], get_blas_thread_counts()) == ({1}, {2})


def test_a_thread_local_limit_reaches_the_threads_of_a_pool(monkeypatch):
    class FakeMKL(threading.local):
        user_api, internal_api, prefix, num_threads = "blas", "mkl", "libmkl_rt", 4
        filepath = "libmkl_rt.so"

        def info(self, **_):
            return {key: getattr(self, key) for key in ("user_api", "prefix", "num_threads")}

        def set_num_threads(self, count):
            self.num_threads = count

    controller = ThreadpoolController()
    controller.lib_controllers = [library := FakeMKL()]
    monkeypatch.setattr(threads, "_find_native_libraries", lambda _: controller)
    assert threads.map_in_threads(lambda _: library.num_threads, range(4), 2) == [1] * 4
    assert library.num_threads == 4


@pytest.mark.usefixtures("inline_executor")
@pytest.mark.parametrize("method", ["train", "score"])
def test_a_failed_job_keeps_no_blas_limit(workspace, method):  # noqa: F811
    workspace.write_plugin(f"""
        from rankbench.runtime.threads import map_in_threads
        class Fails(Scripted):
            def {method}(self, _):
                map_in_threads(lambda divisor: 1 / divisor, [1, 0], 2)
    """)
    assert "ZeroDivisionError" in workspace.run("mine.py:Fails").rankers[0].message
    assert get_blas_thread_counts() == {2}
