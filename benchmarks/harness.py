"""The overhead of the experiment runner, measured on whole `rankbench run` commands.

    python benchmarks/harness.py again [SPEC]      repeating a finished run
    python benchmarks/harness.py compile [SPEC]    a first run, less one with compiled kernels
    python benchmarks/harness.py memory [SPEC]     time, and peak memory over all processes
    python benchmarks/harness.py interrupt [SPEC]  from Ctrl-C during a fit to the exit
    python benchmarks/harness.py search            tuning ease, and as many separate fits
    python benchmarks/harness.py workers           many single-threaded jobs, by 1 and 2 workers

SPEC is configs/ml1m.yaml by default. Run it once beforehand, so that its kernels are compiled.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from timing import measure_seconds

COMMAND = Path(sys.executable).with_name("rankbench")
DEFAULT_SPEC = Path(__file__).parents[1] / "configs" / "ml1m.yaml"


def start_run(spec: Path, out: Path, *options: object) -> psutil.Popen:
    command = [COMMAND, "run", spec, "--out", out, *map(str, options)]
    silent = subprocess.DEVNULL
    return psutil.Popen(command, stdout=silent, stderr=silent, process_group=0)


def measure_run(spec: Path, out: Path, *options: object) -> float:
    return measure_seconds(lambda: wait_for_success(start_run(spec, out, *options)))


def wait_for_success(process: psutil.Popen) -> None:
    if status := process.wait():
        sys.exit(f"Exit status {status} from: {' '.join(map(str, process.args))}")


def measure_repeat(spec: Path, out: Path) -> None:
    first = measure_run(spec, out)
    repeats = [measure_run(spec, out) for _ in range(5)]
    print(f"first {first:.1f} s; again {statistics.median(repeats):.2f} s (median of 5)")


def measure_compilation(spec: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
        first, second = (measure_run(spec, out, "--fresh") for _ in range(2))
    print(f"first {first:.1f} s; second {second:.1f} s; compiling {first - second:.1f} s")


def measure_memory(spec: Path, out: Path) -> None:
    start_time, peak = time.perf_counter(), 0
    process = start_run(spec, out)
    while process.poll() is None:
        with suppress(psutil.Error):  # a process exited after it was listed
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in processes))
        time.sleep(0.05)
    wait_for_success(process)
    print(f"{time.perf_counter() - start_time:.1f} s; {peak / 1e9:.2f} GB peak resident memory")


def measure_interrupt(spec: Path, out: Path) -> None:
    process = start_run(spec, out)
    while process.poll() is None and not any(out.glob(".store/*.npz")):
        time.sleep(0.05)
    time.sleep(1)
    if process.poll() is not None:
        sys.exit("The run ended before it could be interrupted.")
    start_time = time.perf_counter()
    os.killpg(process.pid, signal.SIGINT)
    status = process.wait()
    print(f"exit status {status} after {time.perf_counter() - start_time:.2f} s")


def measure_workers(out: Path, jobs: int, counts: list[int]) -> None:
    ranker = {"ranker": "bpr", "params": {"factors": 64, "epochs": 200}}
    spec = {"data": {"dataset": "synthetic"}, "runs": jobs, "rankers": [ranker]}
    (path := out / "jobs.yaml").write_text(json.dumps(spec))
    times = [measure_run(path, out / str(n), "--workers", n, "--threads", n) for n in counts]
    for count, seconds in zip(counts, times, strict=True):
        print(f"{jobs} jobs, --workers {count}: {seconds:.1f} s, {times[0] / seconds:.2f}x")


def measure_search(out: Path, trials: int = 6, runs: int = 3) -> None:
    """Time a search over a list of penalties and one over their range."""
    import rankbench as rb

    split, penalties = rb.splits(rb.load("ml-1m"), validation=0.1)[0], [30, 100, 300, 1e3, 3e3, 1e4]
    times = []
    for penalty in (300, *penalties):  # the first loads the kernels
        start_time = time.perf_counter()
        model = rb.fit("ease", split.tuning.train, regularization=penalty)
        rb.evaluate(model, split.tuning, "ndcg@10")
        times.append(time.perf_counter() - start_time)
    separate = runs * (trials + 1) * statistics.mean(times[1:])  # with the final fits
    for name, search in (("list", {"regularization": penalties}), ("range", {})):
        spec = {"data": {"dataset": "ml-1m"}, "tune": {"trials": trials}, "runs": runs}
        spec["rankers"] = [{"ranker": "ease", "search": search}]
        (path := out / f"{name}.yaml").write_text(json.dumps(spec))
        seconds = measure_run(path, out / name)
        print(f"{name}: {seconds:.1f} s; separate fits {separate:.1f} s, {separate / seconds:.2f}x")


def main() -> None:
    spec_benchmarks = {
        "again": measure_repeat,
        "compile": measure_compilation,
        "memory": measure_memory,
        "interrupt": measure_interrupt,
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("benchmark", choices=[*spec_benchmarks, "search", "workers"])
    parser.add_argument("spec", nargs="?", type=Path, default=DEFAULT_SPEC)
    parser.add_argument("--out", type=Path, help="keep the run in this directory")
    parser.add_argument("--jobs", type=int, default=120)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.benchmark == "workers":
            measure_workers(Path(directory), arguments.jobs, arguments.workers)
        elif arguments.benchmark == "search":
            measure_search(Path(directory))
        else:
            spec_benchmarks[arguments.benchmark](arguments.spec, arguments.out or Path(directory))


if __name__ == "__main__":
    main()
