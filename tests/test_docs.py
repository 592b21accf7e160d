"""The parts of the manual that list what the code has."""

import re
from pathlib import Path

import pytest

import tandem as td
from tandem.isa.manual import manual

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_encodings_are_current():
    assert page("docs/encoding.md") == manual()


def test_every_function_is_listed():
    functions = {name for name, value in vars(td).items() if getattr(value, "__module__", "").startswith("tandem.func")}
    assert functions <= set(re.findall(r"\w+", page("docs/python.md")))


def test_every_layer_is_listed():
    layers = {name for name, value in vars(td.nn).items() if isinstance(value, type)}
    assert layers <= set(re.findall(r"\w+", page("docs/training.md")))


PAGES = ["accuracy", "attention", "flow", "generation", "megakernel", "sharding", "training", "workbench"]


@pytest.mark.parametrize("name", [*PAGES, pytest.param("models", marks=pytest.mark.full)])
def test_the_code_on_a_page_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TANDEM_DEVICE", "numpy")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page(f"docs/{name}.md"), re.DOTALL)), {})
    assert capsys.readouterr().out


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text(encoding="utf-8")):
            assert (path.parent / link).exists(), f"{path.name}: {link}"
