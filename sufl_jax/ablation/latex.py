"""A LaTeX table of ablation results, which needs only the booktabs package."""

import re
import unicodedata
from collections.abc import Sequence

from tabulate import LATEX_ESCAPE_RULES

SYMBOLS = {"−": "-", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "≠": r"\neq", "∞": r"\infty"}
SYMBOLS |= {"×": r"\times", "±": r"\pm", "→": r"\rightarrow", "ℓ": r"\ell", "√": r"\surd"}
SYMBOLS |= {"|": "|", "ς": r"\varsigma", "ο": "o"}
SYMBOLS |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", (rf"\mathrm{{{c}}}" for c in "ABEZHIKMNOPTX"), strict=True))
# A row that starts with `[` or `*` would be read as an argument of the preceding `\\`.
ESCAPES = LATEX_ESCAPE_RULES | {"[": "{[}", "*": "{*}", '"': r"\texttt{\char34}", "\n": " "}


def escape_latex(text: str) -> str:
    r"""Return `text` for pdfLaTeX, with special characters, symbols and Greek letters as commands.

    >>> print(escape_latex("λ=-1, 5% & a_b"))
    \ensuremath{\lambda}=\ensuremath{-}1, 5\% \& a\_b
    """
    text = re.sub(r"(?<![\w-])-(?=\.?\d)", "−", text)
    return re.sub(r"-(?=-)", "-{}", "".join(map(_escape_character, text)))


def _escape_character(character: str) -> str:
    math, name = SYMBOLS.get(character), unicodedata.name(character, "")
    if not math and (greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name)):
        letter = greek[2].lower().replace("lamda", "lambda")
        math = "\\" + (letter if greek[1] == "SMALL" else letter.title())
    elif name.startswith(("SUPERSCRIPT", "SUBSCRIPT")):
        base = unicodedata.normalize("NFKC", character).replace("−", "-")
        math = f"{'^' if name.startswith('SUPER') else '_'}{{{base}}}"
    return rf"\ensuremath{{{math}}}" if math else ESCAPES.get(character, character)


def format_column(texts: Sequence[str], is_bold: Sequence[bool]) -> list[str]:
    """Return `texts`, like `62.10 ± 0.31` or empty, as math whose decimal points align."""
    pairs = [text.partition(" ± ")[::2] for text in texts]
    width, cells = max(len(margin) for _, margin in pairs), []
    for (mean, margin), bold in zip(pairs, is_bold, strict=True):
        padding = rf"\phantom{{{'0' * (width - len(margin))}}}" * (len(margin) < width)
        blank = rf"\phantom{{{{}}\pm {'0' * (width - 3)}.00}}" * bool(width)
        number = rf"\mathbf{{{mean}}}" if bold else re.sub(r"^[+-](0\.00)$", r"\1", mean)
        suffix = rf" \pm {padding}{margin}" if margin else blank
        cells.append(f"${number}{suffix}$" if mean else "")
    return cells


def format_tabular(headers: Sequence[str], groups: Sequence[Sequence[Sequence[str]]]) -> str:
    """Return a `tabular` of the LaTeX `headers` and rows, with a rule between `groups` of rows."""
    blocks = ["\n".join(rf"{' & '.join(row)} \\" for row in rows) for rows in ([headers], *groups)]
    start = rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}"
    body = "\n\\midrule\n".join(blocks)
    return "\n".join([start, r"\toprule", body, r"\bottomrule", r"\end{tabular}"])
