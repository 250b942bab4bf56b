"""The `rankbench init` command."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankbench.errors import InputError
from rankbench.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from rich.table import Table

    from rankbench.data.profile import DataProfile
    from rankbench.data.questions import Answer, Question

_MAX_SAMPLE_LENGTH = 24


def init(
    data_paths: Annotated[
        list[Path], typer.Argument(metavar="DATA", help="Data files, a directory or a glob.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Spec to write. Default: ./NAME.yaml."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A data setting, such as data.columns.user=buyer."
        ),
    ] = None,
    interactive: Annotated[
        bool | None,
        typer.Option(
            "--ask/--no-ask",
            help="Ask about unused columns, or use the default answers. Default: on a terminal.",
        ),
    ] = None,
) -> None:
    """Profile your data and write a commented spec for it."""
    from rankbench.cli.console import create_stderr_console, print_message
    from rankbench.data.profile import profile_data
    from rankbench.data.readers.table import DataSettingError
    from rankbench.data.spec_template import (
        check_path_is_free,
        get_default_spec_path,
        write_spec_template,
    )
    from rankbench.spec.loader import load_spec

    output = output or get_default_spec_path(data_paths)
    check_path_is_free(output)
    for setting in settings or ():
        if not setting.startswith("data."):
            raise InputError(f"--set {setting}: init accepts only keys that start with `data.`.")
    path = data_paths if len(data_paths) > 1 else data_paths[0]
    spec = load_spec({"data": {"path": path}, "rankers": ["bpr"]}, settings or ()).data
    if interactive is None:
        interactive = sys.stdin.isatty() and sys.stderr.isatty()
    status = create_stderr_console().status("Reading the data")

    def ask_question(question: Question) -> Answer:
        if not interactive:
            return question.answers[0]
        status.stop()
        answer = _prompt_for_answer(question)
        status.start()
        return answer

    try:
        with status:
            profile = profile_data(spec, ask_question)
    except DataSettingError as error:
        hint = f"With init, pass a setting as in --set data.{error.example}"
        raise InputError(f"{error}\n{hint}") from error
    write_spec_template(profile, output)
    _print_profile(profile)
    print_message(f"Wrote {output}. Review it, then: rankbench run {shlex.quote(str(output))}")


def _prompt_for_answer(question: Question) -> Answer:
    from rankbench.cli.console import print_message

    answers = {str(number): answer for number, answer in enumerate(question.answers, 1)}
    print_message(escape_unprintable(f"{question.text} ({', '.join(question.samples)})."), "bold")
    for number, answer in answers.items():
        print_message(escape_unprintable(f"  {number}: {answer.description}"))
    while (choice := typer.prompt("Choice", default="1", err=True).strip()) not in answers:
        print_message(f"Enter a number from 1 to {len(answers)}.")
    return answers[choice]


def _print_profile(profile: DataProfile) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.table import Table

    from rankbench.cli.console import create_stdout_console

    protocol = profile.protocol
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    for name, value in _summarize_profile(profile):
        summary.add_row(name, escape_unprintable(value))
    has_cut = protocol.split.method == "time" and not profile.has_ambiguous_times
    cores = Table(box=SIMPLE_HEAD, caption="Of the rows before the cut" if has_cut else None)
    for heading in ("k-core", "Users", "Items", "Interactions", "Kept", ""):
        cores.add_column(heading, justify="right")
    for core in protocol.cores:
        is_chosen = core.threshold == protocol.spec.min_user_items == protocol.spec.min_item_users
        fraction = core.pair_count / protocol.cores[0].pair_count
        counts = (f"{count:,}" for count in core)
        cores.add_row(*counts, f"{fraction:.0%}", "in the spec" if is_chosen else "")
    create_stdout_console().print(_create_column_table(profile), "", summary, cores, sep="")


def _create_column_table(profile: DataProfile) -> Table:
    from rankbench.cli.console import create_table

    spec = profile.protocol.spec
    roles = {name: "filter" for name, rule in spec.conditions.items() if rule != type(rule)()}
    if spec.events and spec.events.column:
        roles[str(spec.events.column)] = "event type"
    rows = []
    for column in profile.columns:
        role = column.role or roles.get(str(column.name), "unused")
        samples = (
            text if len(text) <= _MAX_SAMPLE_LENGTH else f"{text[:_MAX_SAMPLE_LENGTH]}…"
            for text in column.samples
        )
        rows.append(list(map(escape_unprintable, (str(column.name), role, " | ".join(samples)))))
    return create_table(("Column", "Role", "Samples"), rows)


def _summarize_profile(profile: DataProfile) -> Iterator[tuple[str, str]]:
    from rankbench.data.questions import MAX_EVENT_TYPES
    from rankbench.data.timestamps import format_timestamp

    pairs, times, protocol = profile.dataset.pairs, profile.dataset.events.times, profile.protocol
    user_count, item_count = pairs.matrix.shape
    yield "Data", f"{profile.dataset.name}, {format_count(profile.row_count, 'row')}"
    if event_counts := list(profile.event_counts.items())[:MAX_EVENT_TYPES]:
        yield "Events", ", ".join(f"{name} ({count:,})" for name, count in event_counts)
    for index, (question, answer) in enumerate(profile.decisions):
        yield "" if index else "Choices", f"{question.text}: {answer.description}."
    for index, note in enumerate(profile.dataset.notes):
        yield "" if index else "Reading", note
    counts = user_count, item_count, len(pairs)
    yield "Size", ", ".join(map(format_count, counts, ("user", "item", "interaction"), strict=True))
    sparsity = 1 - len(pairs) / (user_count * item_count)
    yield "Sparsity", f"{sparsity:.3%}; {len(pairs) / user_count:,.1f} items per user"
    if times is not None:
        yield "Time span", f"{format_timestamp(times.min())} to {format_timestamp(times.max())}"
    rebuys = "" if times is None else f"; {profile.rebuy_fraction:.1%} do so a day or more later"
    yield "Repeats", f"{profile.repeat_fraction:.1%} of rows repeat a user-item pair{rebuys}"
    if profile.has_ambiguous_times:
        yield "Split", f"{protocol.split.method}, after data.time_format is set"
        return
    repeats = ", with repeats as hits" if protocol.repeat_items == "allow" else ""
    yield "Split", f"{protocol.split.method}: {protocol.split.format_description()}{repeats}"
    omitted = f", {protocol.omitted_user_count:,} left out" if protocol.omitted_user_count else ""
    yield "", f"{format_count(protocol.evaluated_user_count, 'user')} to evaluate{omitted}"
