"""report.html: its text, its escaping, and its script in a browser."""

import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import suel
from suel.evaluation import evaluate
from suel.model.study import StudyRecord
from suel.report import render
from suel.report.top_rows import select_top_rows
from support.multiclass_data import make_triage_table

NAMES = ["<script>alert(1)</script>", '"><img src=x>', r"$\frac{a$", "{{ 7 * 7 }}", "_低 & β", "f"]
STUDY = {
    "name": "<b>trial</b>",
    "site": "north",
    "participants": ["north", "south", "east"],
    "terms": {"split": "columns", "cohort": None, "limits": {"min_rows": 100}},
    "disclosed": ["Everyone learned the correlations."],
    "held_back": {"rare": "too few rows"},
    "bytes_sent": 1_500_000,
}


def get_verdict(model):
    """Return the Verdict of a binary `model`."""
    return model.build_summary().verdict


def generate_scores(predictor_count=6, row_count=600, signal=1.0):
    """Return normal scores whose class means scale with `signal`, and labels."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=row_count).astype(float)
    mean_differences = signal * np.linspace(1, 2, predictor_count)
    return labels[:, None] * mean_differences + rng.normal(
        size=(row_count, predictor_count)
    ), labels


class ParsedPage(HTMLParser):
    """The set of tag names and the text nodes of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def full_report():
    """Return a report with a study, labels, and markup in its names."""
    values, labels = generate_scores()
    table = suel.Table.from_array(NAMES, values)
    model = replace(
        suel.fit(table, sources=dict.fromkeys(NAMES[:2], "<i>lab</i>")), study=StudyRecord(**STUDY)
    )
    return render(model, scores=model.score(table), labels=labels)


def test_names_are_escaped_in_the_table_and_the_plots(full_report):
    page = ParsedPage(full_report)
    assert not page.tags & {"img", "i"}
    # Once in the ranking, and on both axes of both heat maps.
    assert all(page.texts.count(name) == 5 for name in NAMES[1:])
    assert NAMES[0] in page.texts


def test_sections_run_from_the_verdict_to_the_study(full_report):
    text = ParsedPage(full_report).text
    expected_order = [
        "Study <b>trial</b>",
        "only labels can show",
        "Ranking and weights",
        "Precision and recall",
        "Quartet similarity",
        "Scree plot",
        "north, south, east",
        "1.5 MB",
        "rare was held back because too few rows",
        "Everyone learned the correlations.",
        "limits.min_rows 100",
    ]
    assert sorted(expected_order, key=text.index) == expected_order


def test_wide_sparse_model_needs_no_scores():
    values, _ = generate_scores(predictor_count=45, row_count=300)
    values[:150, 0] = values[150:, 1] = values[:, 2] = np.nan
    page = ParsedPage(render(suel.fit(values)))
    assert {f"x{j}" for j in range(45)} <= set(page.texts)
    assert "Combined scores" not in page.text


def test_verdict_grade_depends_on_labels_and_agreement():
    values, labels = generate_scores()
    assert get_verdict(suel.fit(values)).grade == "care"
    assert get_verdict(suel.fit(values, labels=labels)).grade == "good"
    assert "By threshold" in ParsedPage(render(suel.fit(values, labels=labels))).text
    assert get_verdict(suel.fit(values[:, :3])).grade == "care"
    assert get_verdict(suel.fit(generate_scores(signal=0)[0])).grade == "poor"
    conflicting_verdict = get_verdict(suel.fit(values * [1, -1, 1, -1, 1, -1]))
    assert (conflicting_verdict.grade, conflicting_verdict.findings[0].topic) == (
        "poor",
        "Direction",
    )


@pytest.fixture(scope="module")
def browser():
    """Yield a headless Chromium, or skip the test if there is none."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline_flags)


def open_page(browser, html, **options):
    """Load `html` at a phone's width. Return the page and a list of its errors and requests."""
    page = browser.new_page(viewport={"width": 390, "height": 800}, **options)
    unexpected_events = []
    page.on("console", lambda message: unexpected_events.append(message.text))
    page.on("pageerror", unexpected_events.append)
    page.on("dialog", unexpected_events.append)
    page.route("**", lambda route: unexpected_events.append(route.request.url) or route.abort())
    page.set_content(html)
    return page, unexpected_events


def iter_reports():
    """Yield a labelled, an evaluation, a multiclass and a wide report."""
    values, labels = generate_scores(row_count=400)
    frame = pl.DataFrame(values, NAMES).with_columns(
        id=pl.format("<img src=x>{}", pl.int_range(400))
    )
    table = suel.read(frame)
    class_table = suel.read(make_triage_table(300)[0].rename({"p0": NAMES[0]}))
    model = suel.fit(table, labels=labels)
    multiclass_model = suel.fit(class_table)
    evaluation = evaluate(table, labels)
    yield render(model, scores=model.score(table), labels=labels, table=table)
    yield render(
        evaluation.models["auto"], scores=model.score(table), labels=labels, evaluation=evaluation
    )
    yield render(multiclass_model, scores=multiclass_model.score(class_table), table=class_table)
    yield render(suel.fit(generate_scores(predictor_count=164)[0]))


def test_no_report_has_errors_requests_overflow_or_unescaped_names(browser, full_report):
    for html in [full_report, *iter_reports()]:
        page, unexpected_events = open_page(browser, html, color_scheme="dark")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert unexpected_events == []
        assert page.locator("img, i").count() == 0
        assert page.locator("script").count() == 1


def test_the_browser_would_block_and_report_a_request(browser, full_report):
    html_with_image = full_report.replace(
        "<main>", '<main><img src="http://127.0.0.1:9/elsewhere.png">'
    )
    assert "elsewhere.png" in open_page(browser, html_with_image)[1][0]


def test_the_keyboard_sorts_filters_moves_the_threshold_and_names_a_cell(browser):
    values, labels = generate_scores(predictor_count=45)
    model = suel.fit(values, labels=labels)
    page, unexpected_events = open_page(browser, render(model))
    names = page.locator("#ranking tbody tr:visible td.name")
    page.locator("#ranking button", has_text="Predictor").press("Enter")
    assert names.all_inner_texts() == [f"x{j}" for j in range(45)]
    page.locator("#ranking input").fill("X44")
    assert names.all_inner_texts() == ["x44"]
    page.get_by_role("slider").press("End")
    assert f"flags {model.performance.thresholds[-1].flagged:.1%}" in page.inner_text(
        "#threshold output"
    )
    page.locator("[data-cells]").first.press("ArrowDown")
    row_index, column_index, correlation = re.findall(
        r"[\d.]+", page.locator("#structure output").first.inner_text()
    )
    assert float(correlation) == pytest.approx(
        model.correlation[int(row_index), int(column_index)], abs=0.011
    )
    with page.expect_download() as download:
        page.get_by_text("Save as SVG").first.click()
    assert (
        ElementTree.parse(download.value.path()).getroot().tag.endswith("svg")
        and not unexpected_events
    )


def test_top_rows_have_the_highest_scores_and_list_their_contributors():
    values, _ = generate_scores()
    values[7] = [3, 3, 3, 3, 9, 3]
    table = suel.read(pl.DataFrame(values).with_columns(id=pl.format("gene{}", pl.int_range(600))))
    model = suel.fit(table)
    rows = select_top_rows(model, scores := model.score(table), table.ids(), None, table)
    assert [row.id for row in rows] == [f"gene{index}" for index in np.argsort(-scores)[:15]]
    assert next(row for row in rows if row.id == "gene7").contributors[0][0] == "column_4"
