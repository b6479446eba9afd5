import shutil
import subprocess
from dataclasses import replace

import pytest

from sufl_jax.ablation import Table

NAME = r'[a_b] & 5% #1 $x^2$ {~} \ <|> "q" -- λ=-1 Σ Α 3×3 l½ ℓ₁ x⁴ ≤ ± é'


def make_table(results, controls, **fields):
    cells = {
        name: [{"accuracy": value, "log_loss": 1 - value} for value in values]
        for name, values in results.items()
    }
    return Table(cells, controls, (0, 1, 2), "test", **fields)


@pytest.fixture
def table():
    results = {"paper": [0.90, 0.91, 0.92], "mine": [0.05, 0.08, 0.20]}
    results |= {"random": [0.85, 0.86, 0.87], "random (mine)": [0.85, 0.86, 0.87]}
    controls = dict(zip(results, ["random", "random (mine)"] * 2, strict=True))
    return make_table(results, controls, scores=("accuracy", "log_loss"))


def split_rows(text):
    lines = [line.removesuffix(r" \\") for line in text.splitlines() if line.endswith(r"\\")]
    return {name: cells for name, *cells in (line.split(" & ") for line in lines)}


def test_numbers_are_aligned_math_with_the_best_in_bold(table):
    rows = split_rows(table.to_latex())
    assert list(rows) == ["variant", "paper", "mine", "random"]
    assert rows["variant"][:2] == [r"accuracy (\%)", r"log\_loss (\%)"]
    assert rows["paper"] == [
        r"$\mathbf{91.00} \pm \phantom{0}2.48$",
        r"$\mathbf{9.00} \pm \phantom{0}2.48$",
        "",
        r"$+5.00\phantom{{}\pm 00.00}$",
    ]
    assert rows["mine"][:3] == [r"$11.00 \pm 19.72$", r"$89.00 \pm 19.72$", r"$-80.00 \pm 17.39$"]


def test_lower_is_better_overrides_the_direction(table):
    rows = split_rows(table.to_latex(lower_is_better=["accuracy"]))
    assert ["mathbf" in cell for cell in rows["mine"] + rows["paper"]] == [True] * 2 + [False] * 6
    with pytest.raises(ValueError, match="unknown score 'logloss'"):
        table.to_latex(lower_is_better=["logloss"])


def test_each_budget_has_its_own_best_and_controls():
    names = [f"{variant}, {count}" for count in (3, 30) for variant in ("a", "random")]
    results = {name: [v] * 3 for name, v in zip(names, [0.4, 0.5, 0.9, 0.5], strict=True)}
    controls = {name: f"random, {name.split()[1]}" for name in names}
    settings = {name: {"labels_per_class": name.split()[1]} for name in names}
    text = make_table(results, controls, settings=settings).to_latex()
    assert [n for n, cells in split_rows(text).items() if "mathbf" in cells[0]] == names[1:3]
    assert (list(split_rows(text))[1:], text.count(r"\midrule")) == (names, 2)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX and booktabs")
def test_table_with_special_characters_compiles(table, tmp_path):
    cells, controls = {NAME: table.cells["mine"]} | table.cells, {NAME: "random"} | table.controls
    text = replace(table, cells=cells, controls=controls).to_latex()
    source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{text}"
    (tmp_path / "table.tex").write_text(source + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "table.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout
