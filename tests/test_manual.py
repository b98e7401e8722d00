"""The manual's examples run as they stand, and print what their pages show.

A ``text`` block right after a ``python`` block is that block's output, and must match it word for word. Where the
numbers come from a fitted model, a comment such as ``<!-- within 0.03 -->`` between the two gives their tolerance.
A ``py`` block is not run. After a deliberate change of output, ``python tests/test_manual.py PAGE...`` rewrites the
``text`` blocks; read the diff, and the prose around it.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import pkgutil
import re
import sys
import tempfile
from pathlib import Path

import pytest

import safegym as sg

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n(?:<!-- within (?P<tolerance>[\d.]+) -->\n)?```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")
PAGES = [page for page in sorted(DOCS.glob("**/*.md")) if page != TUTORIAL and EXAMPLE.search(page.read_text("utf-8"))]


def run(page):
    """Run a page's examples in one namespace, and yield each with what it printed."""
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            exec(compile(example["code"], str(page), "exec"), namespace)
        yield example, "".join(line.rstrip() + "\n" for line in stream.getvalue().splitlines())


def matches(printed, shown, tolerance):
    """Whether two outputs are equal or, given a tolerance, differ only in spacing and by that much in each number."""
    if tolerance is None:
        return printed == shown
    if "".join(NUMBER.sub("#", printed).split()) != "".join(NUMBER.sub("#", shown).split()):
        return False
    pairs = zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True)
    return all(abs(float(actual) - float(expected)) <= float(tolerance) for actual, expected in pairs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_shows_what_its_code_prints(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = 0
    for example, printed in run(page):
        shown = example["output"] or ""
        assert matches(printed, shown, example["tolerance"]), f"{example['code']}\nprints\n{printed}\nand not\n{shown}"
        outputs += bool(shown)
    assert outputs, "The page has code, and shows no output."


@pytest.mark.parametrize(
    ("printed", "tolerance", "expected"),
    [
        ("risk [0.5 0.25]", None, True),
        ("risk [0.5 0.26]", None, False),
        ("risk [0.51  0.26 ]", "0.02", True),
        ("risk [0.5 0.28]", "0.02", False),
        ("risk [0.5 nan]", "0.02", False),
        ("cost [0.5 0.25]", "0.02", False),
    ],
)
def test_the_comparison_of_outputs(printed, tolerance, expected):
    assert matches(printed, "risk [0.5 0.25]", tolerance) == expected


def test_the_readme_certifies_its_controller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = [printed for _, printed in run(ROOT / "README.md")]
    assert outputs[0].startswith("CERTIFIED")


def test_the_tutorial_fits_the_api():
    """The tutorial trains for minutes, so its calls are checked against their signatures instead of being run."""
    tree = ast.parse("\n".join(example["code"] for example in EXAMPLE.finditer(TUTORIAL.read_text("utf-8"))))
    certificate_names = {*dir(sg.Certificate), *(field.name for field in dataclasses.fields(sg.Certificate))}
    called = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"\w*cert", ast.unparse(node.value)):
            assert node.attr in certificate_names
        if isinstance(node, ast.Call) and re.fullmatch(r"sg(\.\w+)+", name := ast.unparse(node.func)):
            function = pkgutil.resolve_name(name.replace("sg.", "safegym:", 1))
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            inspect.signature(function).bind(*node.args, **keywords)
            called.add(name)
    assert {"sg.recipes.lunar_lander", "sg.certify", "sg.replay", "sg.write_report", "sg.train"} <= called


def test_the_reference_lists_every_public_name():
    reference = (DOCS / "reference.md").read_text("utf-8")
    assert [name for name in sg.__all__ if not getattr(sg, name) or f"`{name}" not in reference] == []


def test_the_api_pages_cover_every_public_name():
    text = "".join(page.read_text("utf-8") for page in DOCS.glob("api/*.md"))
    documented = [pkgutil.resolve_name(path) for path in re.findall(r"^::: (\S+)", text, re.MULTILINE)]
    for module in (sg, sg.tabular, sg.report):
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        assert [name for name in names if getattr(module, name) not in documented] == []


def rewrite_outputs(page):
    """Replace each output that a page shows by what its code prints now."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list(run(page))
    text = page.read_text("utf-8")
    for example, printed in reversed(results):
        block = f"```python\n{example['code']}```\n"
        if printed:
            comment = f"<!-- within {example['tolerance']} -->\n" if example["tolerance"] else ""
            block += f"\n{comment}```text\n{printed}```\n"
        text = text[: example.start()] + block + text[example.end() :]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        rewrite_outputs(Path(argument).resolve())
