"""Small results to report on, and a reader for their pages."""

from functools import cache
from html.parser import HTMLParser

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import safegym as sg

MARKUP = "<img src=x onerror=window.hit=1></script></svg><b>&amp;"
DOLLARS = r"$\nosuchsymbol_{$"


class Drift(gymnasium.Env):
    """Each column takes a step of N(0, 0.1²), from a uniform start. The action does nothing."""

    def __init__(self, size=1, names=None, label="drift"):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        self.label = label
        if names:
            self.state_names = names

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, self.observation_space.shape)
        return self.x, {}

    def step(self, action):
        self.x = self.x + 0.1 * self.np_random.standard_normal(len(self.x))
        return self.x, 0.0, False, False, {MARKUP: 0.0}

    def __str__(self):
        return self.label


def idle(states):
    return np.zeros((len(states), 1))


def brake(states):
    return -(states[:, :1] + 1.5 * states[:, 1:2])


INTEGRATOR = "safegym/Integrator-v0"
PARK = sg.ReachAvoid("abs(position) <= 1 and abs(velocity) <= 1", "hypot(position, velocity) <= 0.3", 8)


@cache
def refuted():
    return sg.certify(brake, INTEGRATOR, PARK, threshold=0.8, episodes=800, n_jobs=1)


def axis():
    return Figure().subplots()


class Read(HTMLParser):
    """``text`` is all that a page says, ``drawn`` the part inside plots, and ``code`` its commands."""

    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.open, self.parts = html, [], [], []
        self.feed(html)
        self.text = " ".join(self._within("body").split())
        self.drawn, self.code, self.headline = self._within("svg"), self._within("code", ""), self._within("h1")
        self.options = [text for tags, text in self.parts if "option" in tags]

    def _within(self, tag, gap=" "):
        return gap.join(text for tags, text in self.parts if tag in tags and not tags & {"style", "script"})

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open.append(tag)

    def handle_endtag(self, tag):
        del self.open[len(self.open) - 1 - self.open[::-1].index(tag) :]

    def handle_data(self, text):
        self.parts.append((set(self.open), text))


def page_of(result, folder, **options):
    """The page, on which no plot may have failed."""
    sg.write_report(result, folder / "page.html", **options)
    page = Read((folder / "page.html").read_text("utf-8"))
    assert "Drawing it failed" not in page.text
    return page
