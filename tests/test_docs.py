import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

ROOT = Path(__file__).parents[1]


def read_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))


def run_python(page, capsys):
    scope = {"__name__": "__main__"}
    for block in read_code_blocks(page, "python"):
        exec(block, scope)
    return capsys.readouterr().out


def parse_scores(text):
    """Return the first percentage of each line, keyed by the words before it."""
    return {n: float(v) for n, v in re.findall(r"(?m)^\W*([a-z ]+?)\W+(\d+\.\d+)", text)}


def run_commands(page, command, block_index=0):
    for line in read_code_blocks(page, "sh")[block_index].replace("\\\n", "").splitlines():
        words = shlex.split(line)
        status, _, errors = command(*words[1:])
        assert status == 0, errors
        assert Path(words[-1]).stat().st_size


CLAIMS = {  # each page's claim about the scores that it prints
    "table": lambda columns, learned, random, model: min(columns, random, model) > learned + 3,
}


@pytest.mark.parametrize("name", CLAIMS)
@pytest.mark.slow
def test_tutorial_output_matches_documented_scores(name, tmp_path, monkeypatch, capsys, command):
    """Tolerances allow for rounding, which leads L-BFGS to other filters on other CPUs."""
    monkeypatch.chdir(tmp_path)
    page = f"docs/tutorials/{name}.md"
    documented, printed = (
        parse_scores(read_code_blocks(page, "text")[0]),
        parse_scores(run_python(page, capsys)),
    )
    assert list(printed) == list(documented)
    for row, value in documented.items():
        assert printed[row] == pytest.approx(value, abs=2.5 if "learned" in row else 1), row
    assert CLAIMS[name](*printed.values())
    run_commands(page, command)


@pytest.mark.usefixtures("xla_optimizations")
def test_image_tutorial_runs(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    run_python(page := "docs/tutorials/images.md", capsys)
    run_commands(page, command)
    metrics = json.loads(Path("report/metrics.json").read_text())
    assert (metrics["recipe"], metrics["test_accuracy"] > 0.95) == ("auto", True)
    exec(read_code_blocks(page, "py")[0], scope := {})
    assert scope["labels"].tolist() == pd.read_csv("labels.csv", dtype=str)["label"].tolist()
    assert scope["probabilities"][:, 7].mean() > 0.9


@pytest.mark.usefixtures("xla_optimizations")
def test_vibration_tutorial_runs(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    run_python(page := "docs/tutorials/vibration.md", capsys)
    run_commands(page, command)
    assert json.loads(Path("report/metrics.json").read_text())["test_accuracy"] > 0.95
    exec(read_code_blocks(page, "py")[0], scope := {})
    line, seconds = scope["line"], scope["line"].starts / 8000
    assert line.verdict == "outer race"
    assert set(line.labels[seconds < 0.7]) == {"healthy"}
    assert line.novelty[seconds >= 4].min() > 2


@pytest.mark.usefixtures("xla_optimizations")
@pytest.mark.parametrize("with_python", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_unlabeled_tutorial_runs(tmp_path, monkeypatch, capsys, command, with_python):
    monkeypatch.chdir(tmp_path)
    run_python(page := "docs/tutorials/unlabeled.md", capsys)
    run_commands(page, command)
    exec(read_code_blocks(page, "py")[0], scope := {})
    run_commands(page, command, 1)
    table = pd.read_csv("labels.csv", dtype=str)
    assert np.mean(table["label"] == table["sample"].map(scope["get_label"])) > 0.85
    if with_python:
        exec(read_code_blocks(page, "py")[1], scope := {})
        assert (
            scope["clusters"].tolist() == pd.read_csv("clusters/clusters.csv")["cluster"].tolist()
        )
        assert scope["labels"].tolist() == table["label"].tolist()


@pytest.mark.usefixtures("xla_optimizations")
@pytest.mark.slow
def test_objective_tutorial_matches_documented_scores(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("twins.py").write_text(read_code_blocks(page := "docs/tutorials/objective.md", "py")[0])
    documented, printed = (
        {name: float(score) for name, score in re.findall(r"(\w+), 10 labels +\| ([\d.]+)", text)}
        for text in (read_code_blocks(page, "text")[0], run_python(page, capsys))
    )
    assert list(printed) == ["sparse", "patches", "pooled", "random"]
    assert printed == pytest.approx(documented, abs=4)
    assert printed["pooled"] > printed["sparse"] + 3
    run_commands(page, command)


@pytest.mark.slow
def test_study_tutorial_goes_from_an_objective_to_latex(tmp_path, monkeypatch, capsys):
    """Tolerances allow for rounding, which leads L-BFGS to other filters on other CPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    page, number = "docs/tutorials/study.md", r"-?\d+\.\d+"
    for name, source in zip(("idea.py", "study.py"), read_code_blocks(page, "py"), strict=True):
        Path(name).write_text(source)
    texts = run_python(page, capsys), "".join(read_code_blocks(page, "text"))
    printed, documented = ([*map(float, re.findall(number, text))] for text in texts)
    assert printed == pytest.approx(documented, abs=0.05)
    assert Path("filters.png").stat().st_size and Path("loss.png").stat().st_size

    jobs, assembly = read_code_blocks(page, "sh")[0].split("wait\n")
    subprocess.run(["sh", "-c", f"{jobs}wait"], check=True)
    cells = {path: path.stat().st_mtime_ns for path in Path("cells").iterdir()}
    subprocess.run(["sh", "-c", assembly], check=True)
    assert {path: path.stat().st_mtime_ns for path in Path("cells").iterdir()} == cells
    texts = Path("results/ablation.tex").read_text(), read_code_blocks(page, "latex")[0]
    actual, expected = ([re.sub(r"\$.*\$", "", line) for line in t.splitlines()] for t in texts)
    assert actual == expected
    rows = json.loads(Path("results/ablation.json").read_text())["variants"]
    sparsity, dispersal = (
        [row[n]["mean"] for row in rows.values()] for n in ("sparsity", "dispersal")
    )
    assert dispersal[1] < 0.5 < 0.95 < min(dispersal[0], dispersal[2])
    assert sparsity[2] == pytest.approx(sparsity[0], abs=0.04)
    assert sparsity[3] < sparsity[2] < sparsity[1]


@pytest.mark.slow
def test_views_page_runs(capsys):
    first, last = map(float, run_python("docs/views.md", capsys).split())
    assert last < 0.8 * first


@pytest.mark.slow
def test_custom_components_work_in_every_interface(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("mine.py").write_text(read_code_blocks(page := "docs/extending.md", "py")[0])
    printed = parse_scores(run_python(page, capsys))
    assert list(printed) == ["mine", "random", "test"]
    assert min(printed.values()) > 93
    run_commands(page, command)
    assert np.mean(pd.read_csv("a.csv")["label"] == load_digits().target) > 0.95
    assert pd.read_csv("b.csv").shape == (1797, 1 + 10 * 16)
    Path("mine.py").write_text("raise SystemExit")
    assert "--functions FILE.py" in command("predict", "a.sufl", "digits")[2]


@pytest.mark.usefixtures("xla_optimizations")
@pytest.mark.slow
def test_readme_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = run_python("README.md", capsys)
    rows = re.findall(r"\| (paper|mine|random) +\| (\d+)\.", table)
    assert [name for name, _ in rows] == ["paper", "mine", "random"]
    assert "(4, 3, 16, 16)" in table
    assert min(int(accuracy) for _, accuracy in rows) > 85


def test_the_api_reference_is_current():
    actual = runpy.run_path(str(ROOT / "docs/build_api.py"))["build_reference"]()
    assert actual == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run docs/build_api.py"


def test_api_reference_renders_docstring_sections():
    convert = runpy.run_path(str(ROOT / "docs/build_api.py"))["convert_to_markdown"]
    docstring = (
        "Sum.\n\nArgs:\n    x: The ``x``,\n        wrapped.\n\nReturns:\n    The sum.\n\n"
        "Raises:\n    ValueError: It is empty."
    )
    assert convert(docstring) == (
        "Sum.\n\n- `x`: The `x`,\n  wrapped.\n\n**Returns:** The sum.\n\n"
        "**Raises:**\n\n- `ValueError`: It is empty."
    )


def test_relative_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
