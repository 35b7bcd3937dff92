"""Descriptions as HTML and as text. Names that are valid markup are escaped."""

import json
import os
import shutil
import subprocess
import typing
from html.parser import HTMLParser

import pytest

import pplci
from pplci.errors import NotApplicableError
from pplci.report import blocks
from pplci.report.blocks import render_text
from pplci.report.html import render_fragment, render_page
from tests.support.special_names import DATA, MARKUP, TEX

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_notebook_output_escapes_names(comparison):
    for result in (comparison.lead, comparison.posterior, pplci.effects(DATA)):
        page = Page(result._repr_html_())
        assert MARKUP in page.text
        assert "img" not in dict(page.tags)
    assert "learn-then-fit" in Page(comparison._repr_html_()).text


def test_every_kind_of_block_is_rendered_as_text_and_as_html():
    entries = [blocks.Entry("label", MARKUP)]
    text_blocks = [
        blocks.WarningBlock(MARKUP),
        blocks.Headline(MARKUP),
        blocks.Headline("the answer", MARKUP),
        blocks.Heading(MARKUP),
        blocks.Paragraph(MARKUP),
        blocks.Bullets([MARKUP]),
        blocks.Entries(entries),
        blocks.Explanation("because", entries),
        blocks.Table([[MARKUP]], header=["name"]),
    ]
    assert {type(block) for block in text_blocks} | {blocks.Plot} == set(typing.get_args(blocks.Block))
    for block in text_blocks:
        page = Page(render_fragment([block]))
        assert MARKUP in render_text([block])
        assert MARKUP in page.text
        assert "img" not in dict(page.tags)


def test_a_header_keeps_the_letter_case_of_a_name():
    assert "pH" in Page(render_fragment([blocks.Table([["7"]], header=["pH"])])).text


def test_empty_blocks_and_inapplicable_plots_are_omitted():
    def raise_not_applicable(figure):
        raise NotApplicableError("There is nothing to draw.")

    description = [blocks.Entries([]), blocks.Table([]), blocks.Plot(raise_not_applicable, "a caption")]
    assert render_text(description) == ""
    assert [tag for tag, _ in Page(render_fragment(description)).tags] == ["div"]


def test_control_characters_are_escaped():
    assert render_text([blocks.Headline("a\x1b[2Jb")]) == r"a\x1b[2Jb"


def test_a_notebook_shows_every_word_that_is_printed(comparison):
    def split_words(text):
        return set(text.lower().replace(":", " ").split())

    for result in (comparison, comparison.lead, comparison.posterior, pplci.check(DATA), pplci.fit(DATA)):
        output = Page(result._repr_html_().replace("</t", " </t")).text
        assert split_words(str(result)) == split_words(output)


def test_the_page_is_complete_and_self_contained(comparison, tmp_path):
    for name, result in (("one.html", comparison), ("all.html", pplci.effects(DATA))):
        result.report(tmp_path / name)
        page = Page((tmp_path / name).read_text("utf-8"))
        sources = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
        assert len(sources) >= 3
        assert all(source.startswith("data:image/png") for source in sources)
        for phrase in (MARKUP, TEX, "Model check", "Random seed 0", pplci.__version__, "observational"):
            assert phrase in page.text


@pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium on the PATH")
def test_the_page_in_a_browser(comparison, tmp_path):
    comparison.report(tmp_path / "report.html")
    name = "Маркер_<b>&$" + "W" * 70
    table = blocks.Table([[f"{name} {row}", "[0.1, 0.2]"] for row in range(60)], header=["cause", "set"])
    description = [blocks.WarningBlock(name), blocks.Entries([blocks.Entry(name, name)]), table]
    (tmp_path / "long.html").write_text(render_page(name, description), "utf-8")
    (tmp_path / "probe.html").write_text(
        """<meta charset="utf-8"><body onload="const [page, long] = [frames[0].document, frames[1].document];
        const box = long.querySelector('input');
        box.value = 'маркер 59';
        box.dispatchEvent(new Event('input'));
        const visible = [...long.querySelectorAll('.scrolls td:last-child')].filter(cell => cell.offsetHeight);
        document.title = JSON.stringify({drawn: [...page.images].map(image => image.naturalWidth > 0),
        heading: page.querySelector('h1').innerText, answer: page.getElementById('answer').innerText,
        fits: [page, long].map(each => each.documentElement.scrollWidth <= 375),
        count: long.querySelector('output').value,
        in_viewport: visible.map(cell => cell.getBoundingClientRect().right <= 375)})"
        ><iframe src="report.html" width="375"></iframe><iframe src="long.html" width="375"></iframe>""",
        "utf-8",
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        BROWSER,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert json.loads(Page(output).text) == {
        "drawn": [True] * 5,
        "heading": f"What is the total effect of {MARKUP} on {TEX} (average slope)?",
        "answer": comparison.lead.text,
        "fits": [True, True],
        "count": "1 of 60 rows",
        "in_viewport": [True],
    }
