"""Write a run's tables and page, and the reports that `rankbench report` exports."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rankbench.data.download import get_cache_directory
from rankbench.errors import InputError
from rankbench.report.latex import render_latex
from rankbench.report.ordering import get_run_titles, select_rankers
from rankbench.report.page import PAGE_OPTIONS, hash_results, render_html_table, render_page
from rankbench.report.parameters import build_parameter_table
from rankbench.report.table import build_table
from rankbench.report.table_model import ReportOptions, ResultTable
from rankbench.report.terminal import capture_text, print_table
from rankbench.report.text_formats import render_csv, render_markdown
from rankbench.results.comparison import ValueCheck
from rankbench.results.files import PAGE_FILE, TABLE_FILES
from rankbench.results.schema import Results
from rankbench.runtime.files import check_overwrite, has_content, write_file

_RENDERERS = {"markdown": render_markdown, "latex": render_latex, "csv": render_csv}
_FORMAT_BY_SUFFIX = {
    ".md": "markdown",
    ".tex": "latex",
    ".csv": "csv",
    ".html": "html",
    ".txt": "terminal",
}


def write_reports(results: Results | Sequence[Results], directory: Path) -> None:
    """Write the tables and the page of a run, or of the runs of a study, into `directory`."""
    runs = [results] if isinstance(results, Results) else results
    for name, content in _render_table_files(runs).items():
        write_file(directory / name, content)
    if hash_results(runs) not in _read_text(directory / PAGE_FILE):  # plots take 1 to 2 s
        write_file(directory / PAGE_FILE, render_page(runs))


def check_reports(results: Results | Sequence[Results], directory: Path) -> list[ValueCheck]:
    """Check that the reports in `directory` show `results`, if this version wrote them."""
    runs = [results] if isinstance(results, Results) else results
    if any(run.version != version("rankbench") for run in runs):
        return []
    expected = _render_table_files(runs)
    expected[PAGE_FILE] = render_html_table(build_table(runs, PAGE_OPTIONS))
    return [
        ValueCheck((name,), None, None, content.replace("\r", "") in _read_text(directory / name))
        for name, content in expected.items()
        if (directory / name).exists()
    ]


def _render_table_files(runs: Sequence[Results]) -> dict[str, str]:
    table = build_table(runs)
    return {TABLE_FILES[name]: render(table) for name, render in _RENDERERS.items()}


def select_table(runs: Sequence[Results], options: ReportOptions) -> ResultTable:
    """Return the table of scores or, with `options.parameters`, that of the parameters."""
    return (build_parameter_table if options.parameters else build_table)(runs, options)


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def infer_format(path: Path | None) -> str:
    """Return the report format for the suffix of `path`, or "terminal" for None."""
    if path is None:
        return "terminal"
    if path.suffix.lower() not in _FORMAT_BY_SUFFIX:
        suffixes = ", ".join(_FORMAT_BY_SUFFIX)
        raise InputError(f"{path} has no known suffix: give --format, or use one of {suffixes}.")
    return _FORMAT_BY_SUFFIX[path.suffix.lower()]


def render_report(
    runs: Sequence[Results],
    format_name: str,
    options: ReportOptions,
    examples: Sequence[object] = (),
) -> str:
    """Return the report of `runs` as "terminal", "markdown", "latex", "csv" or "html".

    Only "html" shows `examples`.
    """
    if format_name == "html":
        return render_page(runs, options, examples)
    table = select_table(runs, options)
    if format_name == "terminal":
        return capture_text(lambda console: print_table(table, console))
    return _RENDERERS[format_name](table)


def render_plots(
    runs: Sequence[Results], directory: Path, format_name: str, labels: Sequence[str] = ()
) -> dict[Path, bytes]:
    """Return the content of each plot, by path. Each of several runs gets a subdirectory."""
    from rankbench.report.plots import build_plots

    if format_name not in ("pdf", "svg"):
        raise InputError(f"The plot format must be pdf or svg, not {format_name!r}.")
    select_rankers(runs, labels)  # raises for an unknown label
    contents = {}
    for number, (title, results) in enumerate(zip(get_run_titles(runs), runs, strict=True), 1):
        slug = re.sub(r"\W+", "-", f"{number} {title}")[:60].strip("-") if len(runs) > 1 else ""
        for plot in build_plots(results, labels):
            contents[directory / slug / f"{plot.name}.{format_name}"] = plot.render_image(
                format_name
            )
    return contents


def write_report_files(contents: Mapping[Path, bytes], replace: bool) -> None:
    """Write all files, or none if one would overwrite anything but an unedited earlier report.

    Users edit tables and plots, so a file's format does not show that it can be replaced. Instead,
    the hash of each report is recorded in the user's cache, as the name of an empty marker file.
    """

    def is_replaceable(path: Path) -> bool:
        return replace or has_content(path, contents[path]) or _get_marker_path(path).exists()

    for path in contents:
        check_overwrite(path, partial(is_replaceable, path), "an unedited earlier report")
    for path, content in contents.items():
        write_file(path, content)
        with suppress(OSError):  # without a writable cache, the next change needs --replace
            marker = _get_marker_path(path)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _get_marker_path(report: Path) -> Path:
    with report.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return get_cache_directory().with_name("reports") / digest
