import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from itertools import combinations
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from finished_runs import (
    MARKUP_LABEL,
    RunOutcome,
    create_large_results,
    create_outcome,
    create_trials,
    create_typical_results,
    summarize_outcomes,
)
from hypothesis import given
from hypothesis import strategies as st

from rankbench.base.search_space import SearchDimension
from rankbench.report import files
from rankbench.report.charts import separate_positions
from rankbench.report.page import render_page
from rankbench.report.plots import build_plots

SCRIPT_LABEL = "</script><script>document.title='run'</script> $x_$"
# Runs in the page, inside an iframe of the given width, since a headless window cannot be as
# narrow as a phone.
PROBE = """<script>addEventListener("load", () => {
  const table = document.querySelector(".scores");
  const labels = () => [...table.tBodies[0].rows].map((row) => row.cells[0].textContent);
  const click = (n) => (table.tHead.rows[0].cells[n].querySelector("button").click(), labels());
  const left = (element) => element.getBoundingClientRect().left;
  const input = document.querySelector(".chooser input");
  parent.postMessage({
    title: document.title,
    first: document.querySelector("h1").textContent,
    headline: document.querySelector(".headline").textContent,
    orders: [click(3), click(3), click(5)],
    sections: [...document.querySelectorAll("h2")].map((h) => h.textContent),
    drawn: [...document.images].map((image) => image.naturalWidth > 0),
    contents: [...document.querySelectorAll("nav a")].map(
      (a) => document.querySelector(a.hash).textContent
    ),
    saved: [...document.querySelectorAll("figure a")].map((a) => a.href.split(";")[0]),
    widths: [innerWidth, document.documentElement.scrollWidth],
    pinned: (table.parentNode.scrollLeft = 999, left(table.tBodies[0].rows[0].cells[0]))
      - left(table.parentNode),
    background: getComputedStyle(document.body).backgroundColor,
    chosen: (input.click(), [...table.tBodies[0].rows].filter((row) => row.offsetHeight).length),
    hiddenIn: [...document.images].map((image) => atob(image.src.split(",")[1])).filter(
      (svg) => svg.includes(`[id="${input.value}"]{`) && svg.includes(`<g id="${input.value}"`)
    ).length,
  }, "*");
})</script>"""
FRAME = """<script>onmessage = (e) => document.body.textContent = JSON.stringify(e.data)</script>
<iframe src="report.html" width="{}" height="800" scrolling="no"></iframe>"""


@pytest.fixture(scope="module")
def html():
    rows = [
        create_outcome("bpr", 0.3, trials=create_trials(4)),
        create_outcome("ease", 0.35, "baseline"),
        create_outcome(SCRIPT_LABEL, 0.1, "listwise", notes=(SCRIPT_LABEL,)),
        RunOutcome(MARKUP_LABEL, "broken", "baseline", "failed", SCRIPT_LABEL),
    ]
    return render_page([summarize_outcomes(rows, tune={"trials": 4})])


def inspect_in_chromium(html, directory, width):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs chromium on PATH")
    (directory / "report.html").write_text(html + PROBE, "utf-8")
    (directory / "frame.html").write_text(FRAME.format(width), "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync virtual-time-budget=5000 dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split())]
    command += ["--force-dark-mode"] * (width < 600)
    command += [f"--user-data-dir={directory / 'profile'}", (directory / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    return json.loads(unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_works_in_a_browser(html, tmp_path, width):
    page = inspect_in_chromium(html, tmp_path, width)
    assert page["title"] == "experiment · rankbench"
    assert page["first"] == "With ease, 35.0% of users have a hit in their list of 10."
    assert page["headline"].startswith("For the chosen settings, ease is best")
    ascending = [SCRIPT_LABEL, "bpr", "ease"]
    assert page["orders"] == [
        [*order, MARKUP_LABEL] for order in (ascending[::-1], ascending, ascending)
    ]
    assert (len(page["sections"]), page["contents"]) == (11, page["sections"])
    assert page["drawn"] == [True] * 11
    assert page["saved"] == ["data:image/svg+xml"] * 11
    assert (page["pinned"], page["chosen"], page["hiddenIn"]) == (0, 3, 8)
    assert page["background"] == ("rgb(20, 20, 20)" if width < 600 else "rgb(255, 255, 255)")
    assert page["widths"] == [width, width]


def test_the_page_is_self_contained_and_has_one_script(html):
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', html))
    assert html.count("<script") == 1


def test_the_page_has_what_an_audit_needs():
    space = {"factors": SearchDimension(8, 256, log=True)}
    trials = [t.model_copy(update={"params": t.params | {"epochs": 77}}) for t in create_trials(2)]
    rows = [create_outcome("bpr", 0.3, trials=tuple(trials), space=space)]
    results = summarize_outcomes(rows, tune={"trials": 2}, description="Why <b>, 100% #1?")
    html = render_page([results])
    for text in (
        "8 to 256, log scale",
        "Validation ndcg@10",
        "split.validation: 10%",
        "factors=16",
    ):
        assert text in html
    assert "epochs=77" not in html
    assert "Why &lt;b&gt;, 100% #1?" in html
    spec = re.search(r'href="data:text/yaml;charset=utf-8,([^"]*)"', html)[1]
    assert yaml.safe_load(unquote(spec)) == results.spec | {"plugin_directory": "."}


def get_plot(results, section):
    return next(plot for plot in build_plots(results) if plot.section == section).draw().axes[0]


def test_contenders_set_the_scale_and_curves_are_relative_to_the_reference():
    levels = {"bpr": 0.3, "ease": 0.33, "warp": 0.31, "popularity": 0.1}
    results = summarize_outcomes([create_outcome(*row) for row in levels.items()])
    assert get_plot(results, "differences").get_xlim()[0] > -0.02
    assert get_plot(results, "time").get_ylim()[0] > 0.29
    lines = [x for x in get_plot(results, "cutoffs").lines if len(x.get_ydata()) > 1]
    assert sorted(x.get_ydata()[0] for x in lines) == pytest.approx([0, 10 / 3, 10])


def test_the_front_has_only_rankers_that_no_other_dominates():
    results = summarize_outcomes([create_outcome(x, 0.3 + n / 100) for n, x in enumerate("abc")])
    rankers = [
        r.model_copy(update={"fit_seconds": t})
        for r, t in zip(results.rankers, (1, 9, 4), strict=True)
    ]
    front = get_plot(results.model_copy(update={"rankers": tuple(rankers)}), "time").lines[0]
    np.testing.assert_allclose(front.get_xydata(), [[1, 0.3], [4, 0.32]])


def test_the_best_trial_is_drawn_in_steps_to_the_last_trial():
    values = [("ok", 0.2), ("pruned", 0.25), ("ok", 0.3), ("ok", 0.1), ("failed", None)]
    trials = tuple(
        trial.model_copy(update={"status": status, "value": value})
        for trial, (status, value) in zip(create_trials(5), values, strict=True)
    )
    results = summarize_outcomes([create_outcome("bpr", 0.3, trials=trials)], tune={"trials": 5})
    line, _, crosses, _ = get_plot(results, "tuning").lines
    assert (line.get_drawstyle(), list(line.get_ydata())) == (
        "steps-post",
        [0.2, 0.2, 0.3, 0.3, 0.3],
    )
    assert crosses.get_xydata().tolist() == [[2, 0.25]]


def test_a_sweep_and_the_logged_loss_are_plotted():
    rows = [create_outcome(f"size (factors={n})", level) for n, level in ((64, 0.3), (8, 0.1))]
    ((job, result),) = rows[0].fits
    logged = replace(result, logged_metrics={"loss": {1: 0.7, 2: 0.4, 3: 0.3}})
    rows[0] = replace(rows[0], fits=((job, logged),))
    spec = [{"ranker": "bpr", "label": "size", "sweep": {"factors": [64, 8]}}]
    results = summarize_outcomes(rows, rankers=spec)
    axes = get_plot(results, "sweep")
    assert [text.get_text() for text in axes.get_xticklabels()] == ["8", "64"]
    assert axes.lines[0].get_ydata() == pytest.approx([0.1, 0.3])
    assert list(get_plot(results, "logged").lines[0].get_ydata()) == [0.7, 0.4, 0.3]


def test_a_page_of_several_runs_has_a_headline_for_each():
    failed = summarize_outcomes([RunOutcome("bpr", "bpr", None, "failed")], name="other")
    text = render_page([summarize_outcomes([create_outcome("bpr", 0.3)]), failed])
    assert "Only bpr has a score on ndcg@10: 0.3000." in text
    assert "No ranker has a score" in text


def test_a_plot_contains_labels_as_text_and_is_deterministic():
    (plot,) = (
        p
        for p in build_plots(summarize_outcomes([create_outcome(SCRIPT_LABEL[-30:], 0.3)]))
        if p.section == "time"
    )
    texts = list(ElementTree.fromstring(plot.render_image("svg")).itertext())
    assert SCRIPT_LABEL[-30:] in texts
    assert "ndcg@10 (synthetic)" in texts
    assert plot.render_image("svg") == plot.render_image("svg")
    assert plot.render_image("pdf").startswith(b"%PDF")


def test_all_of_25_rankers_are_labelled_without_overlap():
    results = create_large_results()
    plots = [p for p in build_plots(results) if p.section in ("time", "learning")]
    labels = {"time": set(), "learning": set()}
    for plot in plots:
        figure = plot.draw()
        texts = [text for text in figure.axes[0].texts if "ranker" in text.get_text()]
        labels[plot.section] |= {text.get_text() for text in texts}
        boxes = [text.set_fontsize(9) or text.get_window_extent() for text in texts]
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert labels["time"] == labels["learning"] == {ranker.label for ranker in results.rankers}
    assert len({plot.name for plot in build_plots(results)}) == len(build_plots(results))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=25))
def test_labels_keep_their_order_and_their_distance(targets):
    positions = np.array(separate_positions(targets, 0.04))[np.argsort(targets, kind="stable")]
    assert (np.diff(positions) > 0.04 - 1e-9).all()
    assert 0 <= positions[0] <= positions[-1] <= 1 + 1e-9


def test_the_page_is_rendered_again_only_when_the_results_change(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        files, "render_page", lambda runs: drawn.append(runs) or files.hash_results(runs)
    )
    for results in (
        create_typical_results(),
        create_typical_results(),
        create_typical_results(name="other"),
    ):
        files.write_reports(results, tmp_path)
    assert [runs[0].name for runs in drawn] == ["experiment", "other"]
