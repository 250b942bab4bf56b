"""Time rankbench and its peers with equal threads, and print a Markdown table.

    python benchmarks/compare.py [CASE...] [--data NAME...] [--repeats 3] [--threads 2]

Every measurement runs in a new process. Keep the machine otherwise idle.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cases import CASES, Case
from measurement import (
    NEW_ITEM_SOURCES,
    NEXT_ITEM_SOURCES,
    SOURCES,
    SPLITS,
    Measurement,
    Workload,
    Workspace,
)

EPOCHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 70, 100, 150)
HEADINGS = "Case | Data | Fastest peer | Seconds | Ratio | Target | NDCG@10 | Peak MB"


def find_min_epochs(
    compute_ndcg: Callable[[int], float], target_ndcg: float, max_epochs: int = EPOCHS[-1]
) -> int | None:
    candidates = (epochs for epochs in EPOCHS if epochs <= max_epochs)
    return next((epochs for epochs in candidates if compute_ndcg(epochs) >= target_ndcg), None)


def minimize_epochs(
    workspace: Workspace, workload: Workload, target_ndcg: float
) -> Workload | None:
    def compute_ndcg(epochs: int) -> float:
        return workspace.measure_workload(
            workload.replace_params(epochs=epochs), evaluate_factors=True
        ).ndcg

    epochs = find_min_epochs(compute_ndcg, target_ndcg, workload.params.get("epochs", EPOCHS[-1]))
    return workload.replace_params(epochs=epochs) if epochs else None


def match_quality(workspace: Workspace, case: Case) -> Case:
    """Return the case with the epoch counts at which both sides reach the same NDCG."""
    target_ndcg = case.quality * max(
        workspace.measure_workload(peer, evaluate_factors=True).ndcg for peer in case.peers
    )
    peers = case.peers
    if case.quality < 1:
        peers = [
            minimal for peer in peers if (minimal := minimize_epochs(workspace, peer, target_ndcg))
        ] or peers
    if not (workload := minimize_epochs(workspace, case.ours, target_ndcg)):
        raise SystemExit(f"{case.name} on {case.data}: rankbench does not reach {target_ndcg:.4f}.")
    return replace(case, ours=workload, peers=peers)


def measure_medians(
    workspace: Workspace, workloads: list[Workload], repeats: int, evaluate_factors: bool
) -> list[Measurement]:
    # Interleaved, so that a temporary slowdown of the machine affects all workloads.
    rounds = [
        [
            workspace.measure_workload(workload, evaluate_factors and repeat == 0)
            for workload in workloads
        ]
        for repeat in range(repeats)
    ]
    return [
        replace(results[0], seconds=statistics.median(result.seconds for result in results))
        for results in zip(*rounds, strict=True)
    ]


def measure_case(workspace: Workspace, case: Case, repeats: int) -> str:
    if case.quality:
        case = match_quality(workspace, case)
    warm_up = case.ours.replace_params(epochs=1) if "epochs" in case.ours.params else case.ours
    workspace.measure_workload(warm_up)  # compiles the kernels
    workloads, has_quality = [case.ours, *case.peers], bool(case.quality) or case.reports_quality
    ours, *others = measure_medians(workspace, workloads, repeats, has_quality)
    fastest, peer = min(zip(others, case.peers, strict=True), key=lambda pair: pair[0].seconds)
    ratio = fastest.seconds / ours.seconds
    cells = [
        case.name,
        case.data,
        peer.library + (f", {peer.threads} thread" if peer.threads else ""),
        f"{ours.seconds:.3g} / {fastest.seconds:.3g}",
        f"**{ratio:.1f}**",
        f"{case.target:g}" + (", missed" if ratio < case.target else ""),
        f"{ours.ndcg:.4f} / {fastest.ndcg:.4f}" if ours.ndcg and fastest.ndcg else "",
        f"{ours.peak_bytes / 1e6:.0f} / {fastest.peak_bytes / 1e6:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    names = list(dict.fromkeys(case.name for case in CASES))
    sources = SOURCES | NEXT_ITEM_SOURCES | NEW_ITEM_SOURCES
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=names, help=f"of {', '.join(names)}")
    parser.add_argument("--data", nargs="+", choices=sources, default=sources)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"unknown case: {', '.join(unknown)}")

    print(f"Pairs of values are rankbench / peer.\n\n| {HEADINGS} |\n{'|---' * 8}|")
    for data in options.data:
        if cases := [case for case in CASES if case.data == data and case.name in options.cases]:
            with tempfile.TemporaryDirectory() as directory:
                split = SPLITS.get(data)
                workspace = Workspace(sources[data], Path(directory), options.threads, split)
                for case in cases:
                    print(measure_case(workspace, case, options.repeats), flush=True)


if __name__ == "__main__":
    main()
