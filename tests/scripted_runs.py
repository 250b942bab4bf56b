"""Experiments with predetermined scores, for tests of the experiment runner.

Each of 100 users has the training item "a", the validation item "v" and the test item "t". The
ranker puts "v" and "t" first for given fractions of the users, which are then exactly its hit@1.
"""

import json
import textwrap
from pathlib import Path

import pytest

from rankbench.experiment.executors.resources import Resources
from rankbench.experiment.jobs.execute import execute_job
from rankbench.experiment.jobs.runner import Executor
from rankbench.experiment.listener import Listener
from rankbench.experiment.run import list_steps, run_experiment
from rankbench.spec.loader import load_spec

BASE = """
import os, signal, time
from pathlib import Path
from typing import Literal
import numpy as np
from pydantic import NonNegativeFloat
from rankbench import Ranker, RankerError, param

class Scripted(Ranker):
    family = "baseline"

    def fit(self, train, context):
        self.read_ids(train)
        self.train(context)

    def read_ids(self, train):
        self.items, self.validation, self.test = list(train.item_ids), 0.5, 0.5
        self.numbers = np.array([int(user[1:]) for user in train.user_ids])

    def train(self, context):
        pass

    def score(self, users):
        scores = np.zeros((len(users), len(self.items)))
        scores[:, self.items.index("x")] = 1
        scores[self.numbers[users] < round(100 * self.validation), self.items.index("v")] = 3
        scores[self.numbers[users] < round(100 * self.test), self.items.index("t")] = 2
        return scores
"""


class Workspace:
    """A directory with that data, a plugin file, and a spec."""

    def __init__(self, directory):
        self.directory, self.out = Path(directory), Path(directory, "out")
        self.write_file("train.csv", "user,item\nu100,x\n" + self.format_rows("a"))
        self.write_file("validation.csv", "user,item\n" + self.format_rows("v"))
        self.write_file("test.csv", "user,item\n" + self.format_rows("t"))
        self.write_plugin("")
        self.defaults = {}

    @staticmethod
    def format_rows(item, users=100):
        return "".join(f"u{user},{item}\n" for user in range(users))

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(exist_ok=True)
        (self.directory / name).write_text(textwrap.dedent(text))

    def write_plugin(self, source):
        self.write_file("mine.py", BASE + textwrap.dedent(source))

    def write_spec(self, *rankers, **settings):
        data = {part: f"{part}.csv" for part in ("train", "validation", "test")}
        spec = {"data": data, "metrics": ["hit@1"], "rankers": rankers} | self.defaults | settings
        self.write_file("spec.yaml", json.dumps(spec, indent=1))
        return self.directory / "spec.yaml"

    def run(self, *rankers, options=None, **settings):
        self.listener = RecordingListener()
        options = {"out": self.out, "threads": 1, "listener": self.listener} | (options or {})
        return run_experiment(load_spec(self.write_spec(*rankers, **settings)), **options)

    def dry_run(self, *rankers, **settings):
        return list_steps(load_spec(self.write_spec(*rankers, **settings)), self.out)


class RecordingListener(Listener):
    def __init__(self):
        self.steps, self.started_steps, self.ended_steps, self.warnings, self.epochs = (
            [],
            [],
            [],
            [],
            {},
        )

    def planned(self, steps):
        self.steps = list(steps)

    def started(self, step):
        self.started_steps.append(step)

    def advanced(self, step, phase, done, total):
        if phase == "training":
            self.epochs[step] = done

    def finished(self, step):
        self.ended_steps.append(step)

    skipped = finished

    def warn(self, message):
        self.warnings.append(message)

    @property
    def labels(self):
        return [step.label for step in self.started_steps]


class InlineExecutor(Executor):
    """Executes jobs in the test's process, which saves the start-up time of a worker."""

    def execute_job(self, job, report):
        return execute_job(job, self.holdouts[job.step.kind, job.step.split], 1, report)

    def describe_device(self, job):
        return job.describe_device()


def use_inline_executor(monkeypatch):
    monkeypatch.setattr(Resources, "create_executor", lambda *_: InlineExecutor())
    # A process executes one job at a time, so a study must not overlap its data sets.
    monkeypatch.setattr(Resources, "count_concurrent_experiments", lambda *_: 1)


@pytest.fixture
def inline_executor(monkeypatch):
    use_inline_executor(monkeypatch)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def get_recorded_values(results):
    """Return all values that must not depend on the executor or on interruptions."""
    return {
        row.label: (
            row.status,
            [(fit.seed, fit.params, fit.epochs, fit.metrics) for fit in row.fits],
            [(trial.params, trial.status, trial.curve, trial.value) for trial in row.trials],
        )
        for row in results.rankers
    }
