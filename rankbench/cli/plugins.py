"""The commands `list`, `describe`, `check` and `new-plugin`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from rich.table import Table

    from rankbench.base.entry_points import PluginStatus
    from rankbench.base.parameters import Parameter, SearchDomain
    from rankbench.base.ranker import Ranker
    from rankbench.base.sampler import Sampler
    from rankbench.evaluation.metrics import BaseMetric

RankerName = Annotated[
    str,
    typer.Argument(metavar="RANKER", help="An installed ranker or sampler, or file.py:Class."),
]

_TYPE_NAMES = {"boolean": "true or false", "array": "list"}
_BOUND_SIGNS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_STATUS_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


def list_installed() -> None:
    """Show the installed rankers, samplers, metrics and data sets."""
    from rankbench.base.entry_points import METRIC_GROUP, RANKER_GROUP, load_all_plugins
    from rankbench.base.registry import find_ranker
    from rankbench.base.sampler import SAMPLER_GROUP, find_sampler
    from rankbench.cli.console import create_plain_text, create_stdout_console

    rankers = list(load_all_plugins(RANKER_GROUP, find_ranker))
    samplers = list(load_all_plugins(SAMPLER_GROUP, find_sampler))
    metrics = list(load_all_plugins(METRIC_GROUP, _load_metric_class))
    console = create_stdout_console()
    console.print(_create_plugin_table(rankers, samplers, metrics))

    problems = [status.problem for statuses in (rankers, samplers, metrics) for status in statuses]
    sections = {
        # Both sides of a name conflict report the same problem.
        "Problems": list(dict.fromkeys(filter(None, problems))),
        "Not installed": list(_describe_missing_packages(rankers)),
    }
    for title, lines in sections.items():
        if lines:
            console.print(create_plain_text(f"\n{title}", "bold"))
        for line in lines:
            console.print(create_plain_text(f"  {line}"), soft_wrap=True)


def describe(name: RankerName) -> None:
    """Show the parameters of a ranker or a sampler."""
    from rankbench.base import entry_points, registry
    from rankbench.base.conformance.runner import find_ranker_or_sampler
    from rankbench.base.sampler import SAMPLER_GROUP, Sampler
    from rankbench.cli.console import create_plain_text, create_stdout_console

    cls = find_ranker_or_sampler(name)
    paragraphs = entry_points.get_docstring_paragraphs(cls)
    if issubclass(cls, Sampler):
        tags, group = ["sampler"], SAMPLER_GROUP
    else:
        tags, group = (
            [cls.family, *["deterministic"] * cls.deterministic],
            entry_points.RANKER_GROUP,
        )
        paragraphs.append(f"Paper: {cls.paper}" if cls.paper else "")
        for package in registry.find_missing_default_packages(cls):
            paragraphs.append(str(entry_points.create_missing_package_error(name, package)))
    if name.rpartition("/")[2] in entry_points.get_installed_plugins(group):
        plugin = entry_points.find_plugin(group, name)
        tags.append(f"from {plugin.package} {plugin.version}")

    console = create_stdout_console()
    console.print(create_plain_text(name, "bold"), create_plain_text(f"({', '.join(tags)})"))
    for paragraph in filter(None, paragraphs):
        console.print(create_plain_text(f"\n{paragraph}"))
    console.print()
    table = _create_parameter_table(cls)
    console.print(table if table.rows else "It has no parameters.")


def check(
    name: RankerName,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a parameter. Repeatable."),
    ] = None,
) -> None:
    """Run the conformance checks on a ranker or a sampler."""
    from rich.padding import Padding

    from rankbench.base.conformance.runner import run_checks
    from rankbench.cli.console import create_plain_text, create_stdout_console
    from rankbench.spec.loader import parse_setting

    params = {key: value.to_python() for key, value in map(parse_setting, settings or ())}
    console = create_stdout_console()
    counts: Counter[str] = Counter()
    for result in run_checks(name, params):
        counts[result.status] += 1
        label = create_plain_text(f"{result.status:7}", _STATUS_STYLES[result.status])
        console.print(label, result.description)
        if result.reason:
            console.print(Padding(create_plain_text(result.reason), (0, 0, 0, 10), expand=False))
    summary = ", ".join(f"{counts[status]} {status}" for status in _STATUS_STYLES if counts[status])
    console.print(create_plain_text(f"\n{name}: {summary}", "bold"))
    if counts["failed"]:
        raise typer.Exit(1)


def create_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new plugin's name.")],
    kind: Annotated[
        Literal["ranker", "loss", "sampler", "torch"],
        typer.Option(help="Subclass Ranker, LossRanker, Sampler or TorchRanker."),
    ] = "ranker",
) -> None:
    """Write an installable plugin package into ./NAME."""
    from rankbench.base.conformance.scaffold import write_plugin
    from rankbench.cli.console import print_message

    files = "".join(f"  {path}\n" for path in write_plugin(name, Path(), kind))
    print_message(
        f"Wrote:\n{files}\nTo try it:\n"
        f"  pip install -e ./{name}\n"
        f"  rankbench check {name}\n"
        f"  rankbench run {name}/compare.yaml"
    )


def _load_metric_class(name: str) -> type[BaseMetric]:
    from rankbench.base.entry_points import METRIC_GROUP, load_plugin
    from rankbench.evaluation.metrics import parse_metric

    has_cutoff = getattr(load_plugin(METRIC_GROUP, name), "has_cutoff", False)
    return type(parse_metric(f"{name}@1" if has_cutoff else name))


def _create_plugin_table(
    rankers: list[PluginStatus[type[Ranker]]],
    samplers: list[PluginStatus[type[Sampler]]],
    metrics: list[PluginStatus[type[BaseMetric]]],
) -> Table:
    from rankbench.base.entry_points import get_summary
    from rankbench.base.ranker import FAMILIES
    from rankbench.base.sampler import BUILT_IN_SAMPLERS
    from rankbench.cli.console import create_plain_text, create_table
    from rankbench.spec.catalogue import DATASETS

    sections = {
        f"{family.capitalize()} rankers": [
            (status.name, status.package, get_summary(status.loaded))
            for status in rankers
            if status.loaded and status.loaded.family == family
        ]
        for family in FAMILIES
    }
    sections["Samplers"] = [
        *((name, "rankbench", get_summary(cls)) for name, cls in BUILT_IN_SAMPLERS.items()),
        *((s.name, s.package, get_summary(s.loaded)) for s in samplers if s.loaded),
    ]
    sections["Metrics"] = [
        (f"{status.name}@k" if cls.has_cutoff else status.name, status.package, get_summary(cls))
        for status in metrics
        if (cls := status.loaded)
    ]
    sections["Data sets"] = [(name, "rankbench", data.summary) for name, data in DATASETS.items()]

    table = create_table(("Name", "Package", "Description"), ())
    for title, rows in sections.items():
        table.add_row(create_plain_text(title, "bold"))
        for name, package, summary in rows:
            cells = (f"  {name}", "cyan"), (package, "dim"), (summary, "")
            table.add_row(*(create_plain_text(text, style) for text, style in cells))
        table.add_section()
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    return table


def _describe_missing_packages(rankers: list[PluginStatus[type[Ranker]]]) -> Iterator[str]:
    """Yield, for each optional package that is missing, its rankers and its install command."""
    from rankbench.base import entry_points, registry
    from rankbench.errors import format_source_install_hint

    names_by_hint = defaultdict(list)
    for status in rankers:
        if status.loaded:
            for package in registry.find_missing_default_packages(status.loaded):
                names_by_hint[entry_points.get_install_hint(package)].append(status.name)
    for name, directory in registry.BUNDLED_PLUGINS.items():
        if name not in entry_points.get_installed_plugins(entry_points.RANKER_GROUP):
            hint = format_source_install_hint(f"./plugins/{directory}")
            names_by_hint[hint].append(name)
    for hint, names in names_by_hint.items():
        yield f"{', '.join(names)}\n    {hint}"


def _create_parameter_table(cls: type[Ranker] | type[Sampler]) -> Table:
    from rankbench.base.ranker import Ranker
    from rankbench.base.registry import build_with_defaults
    from rankbench.cli.console import create_table

    parameters = cls.get_declared_parameters()
    # search_space may override the declared domains, but it needs an instance.
    ranker = build_with_defaults(cls) if issubclass(cls, Ranker) else None
    domains = ranker.search_space() if ranker else {n: p.search for n, p in parameters.items()}
    rows = [
        (
            name,
            _format_value(parameter.default) + "*" * bool(parameter.derive),
            _format_search_domain(domains.get(name)),
            _describe_parameter(parameter),
        )
        for name, parameter in parameters.items()
    ]
    table = create_table(("Parameter", "Default", "Search", "Description"), rows)
    table.columns[0].no_wrap, table.columns[0].style = True, "cyan"
    table.columns[2].max_width = 16
    if any(parameter.derive for parameter in parameters.values()):
        table.caption_justify = "left"
        table.caption = "* The default and the range are scaled to the size of the training data."
    return table


def _format_value(value: Any) -> str:
    """Format a parameter value as it is written in a spec."""
    if value is ...:
        return "required"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_search_domain(domain: SearchDomain | None) -> str:
    if domain is None or isinstance(domain, tuple):
        return ", ".join(map(_format_value, domain or ()))
    scale = ", log" if domain.log else ""
    return f"{_format_value(domain.low)} to {_format_value(domain.high)}{scale}"


def _describe_parameter(parameter: Parameter) -> str:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        allowed = _describe_schema(TypeAdapter(parameter.annotation).json_schema())
    except PydanticUserError:  # a type without a JSON Schema
        allowed = ""
    return f"{parameter.doc} {f'({allowed})' if allowed else ''}".strip()


def _describe_schema(schema: dict[str, Any]) -> str:
    """Summarize the values that a JSON Schema allows, as in "integer > 0"."""
    if "anyOf" in schema:
        return " or ".join(map(_describe_schema, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(_format_value, schema.get("enum") or [schema["const"]]))
    json_type = schema.get("type", "")
    bounds = " and ".join(
        f"{sign} {_format_value(schema[key])}"
        for key, sign in _BOUND_SIGNS.items()
        if key in schema
    )
    return f"{_TYPE_NAMES.get(json_type, json_type)} {bounds}".strip()
