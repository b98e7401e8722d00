import numpy as np
import pytest

import safegym as sg
from tests.report.browser import CHROMIUM, chromium
from tests.report.pages import DOLLARS, MARKUP, Drift, idle, page_of

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
NAME = "<i onclick=hit=1>a</i>"
CONDITION = f'x[0] < 0.5 and x[1] < 0.7 and info["{MARKUP}"] < x[2] + 1'
SHOWN = """[...document.querySelector(".choice").querySelectorAll("svg")].filter(svg => svg.checkVisibility())
    .map(svg => [...svg.querySelectorAll("text")].map(text => text.textContent))"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("page"), Drift(3, (NAME, DOLLARS, "_温度"), MARKUP)
    page_of(sg.certify(idle, env, sg.ReachAvoid(CONDITION, horizon=1), threshold=0.1, episodes=400, n_jobs=1), folder)
    return folder / "page.html"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def test_the_control_shows_another_pair_of_axes(tab, path):
    tab.open(path)
    (labels,) = tab.value(SHOWN)
    assert {NAME, DOLLARS} <= set(labels) and "_温度" not in labels
    tab.value('document.querySelector("select").focus()')
    tab.press("ArrowDown")
    (labels,) = tab.value(SHOWN)
    assert {NAME, "_温度"} <= set(labels) and DOLLARS not in labels


def test_markup_stays_text_and_nothing_is_fetched(tab, path):
    tab.open(path)
    assert tab.value('[typeof hit, document.querySelectorAll("img, b, i").length, document.scripts.length]') == [
        "undefined",
        0,
        1,
    ]
    assert MARKUP in tab.value("document.title") and CONDITION in tab.value(
        'document.querySelector("header").innerText'
    )
    fetched = [event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")]
    assert [url for url in fetched if not url.startswith("data:")] == [path.resolve().as_uri()]
    assert not tab.heard("Runtime.exceptionThrown") and not tab.heard("Log.entryAdded")


@pytest.mark.parametrize(("width", "height", "scheme"), [(1280, 720, "light"), (360, 740, "dark")])
def test_the_page_fits_and_plots_take_the_pages_ink(tab, path, width, height, scheme):
    tab.open(path, width, height, scheme)
    assert tab.value("document.documentElement.scrollWidth") <= width
    assert tab.value('document.querySelector(".claim dd").getBoundingClientRect().bottom') < height
    ink, drawn = tab.value(
        '[getComputedStyle(document.body).color, getComputedStyle(document.querySelector("text")).fill]'
    )
    assert ink == drawn and (int(ink[4:].split(",")[0]) > 128) == (scheme == "dark")


def test_the_keyboard_reaches_the_command_and_selects_it(tab, path):
    tab.open(path)
    for _ in range(12):
        tab.press("Tab")
        if tab.value("document.activeElement.tagName") == "PRE":
            break
    assert tab.value("getSelection().toString()").strip() == tab.value('document.querySelector("pre").textContent')


def test_print_cuts_nothing_off_and_needs_no_background(tab, tmp_path):
    log = sg.collect(Drift(), idle, 300, episode_length=1, n_jobs=1)
    page_of(sg.survey(log, None, sg.ReachAvoid("x[0] < 0.5", horizon=1), at=np.linspace(-1, 1, 50)[:, None]), tmp_path)
    cut = '[...document.querySelectorAll(".scroll, dd")].some(box => box.scrollHeight > box.clientHeight + 9)'
    tab.open(tmp_path / "page.html", 700)
    assert tab.value(cut)
    tab.call("Emulation.setEmulatedMedia", media="print")
    assert not tab.value(cut)
    assert tab.value('getComputedStyle(document.querySelector(".subject strong")).color') != "rgb(255, 255, 255)"
