"""Run the examples in the README and in docs/, and check the links of the documentation.

A comment on the line above a fenced block marks the block as an example:

    <!-- file: shop.yaml -->     write the block to that file
    <!-- run -->                 run it as a shell script or as Python, according to its language
    <!-- run: needs torch -->    the same, but the page ends here without that module or program
    <!-- spec -->                validate it as a spec, with defaults for `data` and `rankers`
    <!-- output -->              compare it with the standard output of the last shell script
    <!-- listing: configs/a.py -->   check that the repository's file ends with the block

The examples of a page run in order, in one directory. It starts with a generated orders.csv and a
copy of configs/ in which orders.csv replaces the named data sets, so that nothing is downloaded.
The copies also have a minimal tuning budget.
"""

import inspect
import os
import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml

import rankbench
from rankbench import InputError
from rankbench.spec.loader import load_spec, load_spec_or_study

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [
    *sorted(ROOT.glob("*.md")),
    *MANUAL[1:],
    *sorted(ROOT.glob("plugins/*/README.md")),
    ROOT / "results/published/README.md",
]
CONFIGS = sorted(ROOT.glob("configs/**/*.yaml"))
MARKER = r"<!--\s*(file|run|spec|output|listing)\b"
EXAMPLE = re.compile(rf"(?ms)^{MARKER}(?:: (.+?))? -->\n```(\w*)\n(.*?)^```$")
SPEC_DEFAULTS = {"data": "{dataset: synthetic}", "rankers": "[bpr]"}


def format_path(path):
    return path.relative_to(ROOT).as_posix()


def find_examples(page):
    return EXAMPLE.findall(page.read_text("utf-8"))


def read_text_block(page):
    return re.search(r"(?ms)^```text\n(.*?)^```$", page.read_text("utf-8"))[1]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    directory = tmp_path / "work"
    directory.mkdir()
    monkeypatch.chdir(directory)
    # Columns: user, item, rating and Unix time. The data has a 10-core of ratings of at least 4.
    bounds = [(0, 150), (0, 100), (3, 6), (1_700_000_000, 1_730_000_000)]
    rows = np.random.default_rng(0).integers(*np.transpose(bounds), size=(6000, len(bounds)))
    np.savetxt("orders.csv", rows, "%d", ",", header="user,item,rating,time", comments="")
    shutil.copytree(ROOT / "configs", "configs")
    for config in directory.glob("configs/**/*.yaml"):
        spec = yaml.safe_load(config.read_text("utf-8"))
        for data in (entry["data"] for entry in spec.get("datasets", [spec])):
            if data.get("dataset", "synthetic") != "synthetic":
                del data["dataset"]
                data["path"] = str(directory / "orders.csv")
        if "tune" in spec:
            spec |= {"tune": {"trials": 2}, "runs": 1}
        config.write_text(yaml.safe_dump(spec), "utf-8")
    return directory


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a shell script and returns its standard output.

    In the script, pip installs offline and into a temporary directory.
    """
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    environment = os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "COLUMNS": "80",
        "PIP_TARGET": str(site),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip inverts this variable: 0 turns isolation off
    }

    def run_script(script, **variables):
        command = ["bash", "-eo", "pipefail", "-c", script]
        options = {"env": environment | variables, "encoding": "utf-8"}
        process = subprocess.run(command, capture_output=True, **options)
        assert process.returncode == 0, f"{script}\n{process.stdout}\n{process.stderr}"
        return process.stdout

    return run_script


def is_installed(name):
    return bool(shutil.which(name) or find_spec(name))


def validate_spec(text):
    defaults = [
        f"{k}: {v}\n" for k, v in SPEC_DEFAULTS.items() if not re.search(f"(?m)^{k}(sets)?:", text)
    ]
    Path("fragment.yaml").write_text(text + "".join(defaults), "utf-8")
    load_spec_or_study("fragment.yaml")


def parse_line(line):
    """Return the line's words with decimal numbers masked, and its metric values.

    Metric values have at least three decimal places, which distinguishes them from times.
    """
    words = re.sub("─+", "─", re.sub(r"\d+\.\d+", "#", line)).split()
    return words, [float(value) for value in re.findall(r"\d+\.\d{3,}", line)]


def assert_output_contains(output, sample, tolerance):
    """Assert that `output` has the lines of `sample` in order. A line of `...` is ignored."""
    remaining_lines = map(parse_line, output.splitlines())
    for line in sample.splitlines():
        if line != "...":
            words, values = parse_line(line)
            expected = words, pytest.approx(values, abs=tolerance)
            assert expected in remaining_lines, f"No line matches {line!r} in:\n{output}"


@pytest.mark.parametrize("page", list(filter(find_examples, MANUAL)), ids=format_path)
@pytest.mark.usefixtures("working_directory")
def test_examples_run(page, run_script):
    namespace, output = {"__name__": "__main__"}, ""
    for action, argument, language, code in find_examples(page):
        if action == "file":
            Path(argument).parent.mkdir(parents=True, exist_ok=True)
            Path(argument).write_text(code, "utf-8")
        elif action == "spec":
            validate_spec(code)
        elif action == "listing":
            assert (ROOT / argument).read_text("utf-8").endswith(code)
        elif action == "output":
            # On another processor, rounding can change a tuned parameter.
            assert_output_contains(output, code, tolerance=0.003)
        elif argument and not is_installed(argument.removeprefix("needs ")):
            pytest.skip(f"the rest of the page {argument}")
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            # A second worker process would mostly repeat the first one's imports and compilation.
            output = run_script(code, LOKY_MAX_CPU_COUNT="1")


def test_readme_table_matches_movielens(run_script, tmp_path):
    ratings = Path(os.environ.get("RANKBENCH_DATA", ""), "ml-1m/ratings.dat").resolve()
    if not ratings.is_file():
        pytest.skip("needs ml-1m/ratings.dat under $RANKBENCH_DATA")
    spec = yaml.safe_load((ROOT / "configs/ml1m.yaml").read_text("utf-8"))
    spec["rankers"] = [r for r in spec["rankers"] if isinstance(r, str) or "optional" not in r]
    (tmp_path / "ml1m.yaml").write_text(yaml.safe_dump(spec), "utf-8")
    output = run_script(f"rankbench run '{tmp_path}/ml1m.yaml' --out '{tmp_path}/results'")
    assert_output_contains(output, read_text_block(README), tolerance=0.00015)


@pytest.mark.usefixtures("working_directory")
def test_quoted_spec_error_matches():
    Path("shop.yaml").write_text("data: {path: orders.csv}\nrankers: [bpr]\nsplit:\n  metod: time")
    with pytest.raises(InputError) as raised:
        load_spec("shop.yaml")
    assert read_text_block(ROOT / "docs/spec.md") == f"Error: {raised.value}\n"


def test_api_reference_lists_the_parameters_of_each_function():
    reference = (ROOT / "docs/api.md").read_text("utf-8").partition("## Reference")[2]
    signatures = dict(re.findall(r"`(\w+)\((\w[^`]*)\)`", reference))
    assert len(signatures) > 10
    for name, text in signatures.items():
        expected = list(inspect.signature(getattr(rankbench, name)).parameters)
        assert [re.search(r"\w+", part)[0] for part in text.split(", ")] == expected, name


@pytest.mark.parametrize("config", CONFIGS, ids=format_path)
def test_config_is_valid(config):
    assert load_spec_or_study(config).name == config.stem


@pytest.mark.parametrize("page", MANUAL, ids=format_path)
def test_every_marker_is_well_formed(page):
    markers = re.findall(rf"(?m)^\s*{MARKER}", page.read_text("utf-8"))
    assert len(markers) == len(find_examples(page))


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def find_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", ALL_PAGES, ids=format_path)
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", read_prose(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"
