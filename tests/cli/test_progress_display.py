import io
import re
import sys

from sufl_jax.cli.progress_display import display_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def render_lines(text):
    """Return the lines that a terminal shows for `text`, where a carriage return overwrites."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for segment in line.split("\r"):
            shown = segment + shown[len(segment) :]
        lines.append(shown.rstrip())
    return lines


def test_terminal_gets_a_bar_that_leaves_only_the_output(monkeypatch):
    terminal = Terminal()
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, terminal)
    with display_progress(0, 0) as progress:
        progress("learning", 10, 200)
        print("a warning", file=sys.stderr)
        progress("extracting", 1, 4)
        print("the result", flush=True)
    assert re.search(r"learning: +5%\|.*\| 10/200", terminal.getvalue())
    assert render_lines(terminal.getvalue()) == ["a warning", "the result", ""]


def test_pipe_gets_plain_lines(capsys):
    with display_progress(0, 0) as progress:
        progress("learning", 10, 2000)
    assert re.fullmatch(r" *[\d.]+ s  learning 10/2,000\n", capsys.readouterr().err)
