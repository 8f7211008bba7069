import base64
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.studies import COVARIATES, run_quick_analysis, simulate_table

ARMS = ["<script>none</script>", "$5 off $20 \\x^", "_\x1b[2J手紙"]
TITLE = "</title><script>$x$"
OUTCOME, COVARIATE = '"><img src=x>', "{{ 7 * 7 }} & $a$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def extract_plot_texts(self):
        sources = [attrs["src"] for tag, attrs in self.tags if tag == "img"]
        plots = [
            base64.b64decode(src.removeprefix("data:image/svg+xml;base64,")) for src in sources
        ]
        return {text.strip() for svg in plots for text in ElementTree.fromstring(svg).itertext()}


@pytest.fixture(scope="module")
def analysis():
    table = simulate_table(2400, effect="linear", n_arms=3, selection=0.5)
    table["arm"] = np.array(ARMS)[table["arm"]]
    return run_quick_analysis(
        table.rename(columns={"y": OUTCOME, "x0": COVARIATE}),
        outcome=OUTCOME,
        covariates=[COVARIATE, *COVARIATES[1:]],
        control=ARMS[0],
        cost=0.5,
        budget=300,
        title=TITLE,
    )


@pytest.fixture(scope="module")
def path(analysis, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    analysis.report(path)
    return path


def test_report_starts_with_answer_and_ends_with_assumptions(path):
    sections = [attrs["id"] for tag, attrs in Page(path).tags if tag == "section"]
    assert (sections[0], sections[-1]) == ("answer", "assumptions")


def test_report_is_self_contained(path):
    tags = Page(path).tags
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in tags}
    assert {attrs["src"][:5] for _, attrs in tags if "src" in attrs} == {"data:"}


def test_labels_are_escaped_in_report_plots_and_verdict(analysis, path):
    page, escaped = Page(path), "_\\x1b[2J手紙"
    assert all(label in page.text for label in [*ARMS[:2], escaped, OUTCOME, COVARIATE, TITLE])
    assert {ARMS[1], escaped, COVARIATE} <= {
        text.split(" (n = ")[0] for text in page.extract_plot_texts()
    }
    assert escaped in analysis.verdict()
    assert "\x1b" not in analysis.verdict() + page.text


def test_repr_and_repr_html_show_verdict(analysis, tmp_path):
    assert repr(analysis) == analysis.verdict()
    (tmp_path / "cell.html").write_text(analysis._repr_html_(), encoding="utf-8")
    cell = Page(tmp_path / "cell.html")
    assert {tag for tag, _ in cell.tags} == {"div", "h3", "strong", "b", "small"}
    assert all(text in cell.text for text in ["Decision: give", TITLE, OUTCOME, ARMS[1]])


def test_footer_records_settings_version_and_date(path):
    footer = Page(path).text.partition("Settings:")[2]
    assert all(text in footer for text in ["budget = 300", "seed = 0", "max_steps=100"])
    assert re.search(r"lite-ext .+ on \d{4}-\d\d-\d\d", footer)


def test_verdict_is_short_and_report_is_complete_with_25_arms(tmp_path):
    rng, names = np.random.default_rng(0), [f"offer {k:02}" for k in range(25)]
    table = simulate_table(1500).assign(arm=rng.choice(names, 1500))
    table["y"] += table["arm"].str[-2:].astype(int) % 5 * table["x0"]
    analysis = run_quick_analysis(table, covariates=["x0"], control=names[0], budget=400)
    assert len(analysis.verdict().splitlines()) <= 50
    analysis.report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert all(name in page.text for name in names)
    assert set(names[1:]) <= {text.split(" (n = ")[0] for text in page.extract_plot_texts()}


def test_report_requires_overwrite(analysis, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("existing")
    with pytest.raises(FileExistsError):
        analysis.report(path)
    assert path.read_text() == "existing"
    analysis.report(path, overwrite=True)
    assert "The findings" in Page(path).text


@pytest.mark.parametrize(
    "make_table",
    [
        lambda: simulate_table(30, selection=0),
        lambda: simulate_table(200).assign(y=0),
        lambda: simulate_table(600, selection=5),
        lambda: simulate_table(300).eval("y = y * 1e-9").astype({"arm": bool}),
    ],
    ids=["few rows", "constant outcome", "poor overlap", "tiny units"],
)
@pytest.mark.filterwarnings("ignore:Poor overlap")
def test_degenerate_study_report_has_no_nan_or_none(make_table, tmp_path):
    analysis = run_quick_analysis(make_table())
    analysis.report(tmp_path / "report.html")
    json.dumps(analysis.summary(), allow_nan=False)
    words = (Page(tmp_path / "report.html").text + analysis.verdict()).split()
    assert not {"nan", "None", "inf"} & {word.strip("+-().,") for word in words}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_loads_plots_and_fits_mobile_viewport(path, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(
        f"""<iframe width="375" height="800" src="{path.as_uri()}" onload="
        const page = this.contentDocument;
        document.title = [
          [...page.images].filter(image => image.naturalWidth > 0).length,
          page.documentElement.scrollWidth <= page.documentElement.clientWidth,
        ].join()"></iframe>"""
    )
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update --allow-file-access-from-files"""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    result = subprocess.run(
        [*command, "--dump-dom", probe.as_uri()],
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    n_plots = sum(tag == "img" for tag, _ in Page(path).tags)
    assert n_plots >= 8
    assert f"<title>{n_plots},true</title>" in result.stdout
