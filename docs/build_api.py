"""Write api.md from the docstrings: ``python docs/build_api.py``."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

from sufl_jax.core.binding import get_parameters

MODULES = ["", ".objectives", ".encoders", ".learners", ".data", ".ablation", ".plots", ".sklearn"]


def format_signature(function):
    def strip_annotation(parameter):
        if parameter.default is parameter.empty:
            return parameter.replace(annotation=parameter.empty)
        default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
        return parameter.replace(annotation=parameter.empty, default=Verbatim(default))

    parameters = get_parameters(function).values()
    return str(inspect.Signature([strip_annotation(p) for p in parameters if p.name != "self"]))


class Verbatim(str):
    def __repr__(self):
        return str(self)


def convert_to_markdown(docstring):
    """Convert a Google-style docstring, with its examples, to Markdown."""
    text, prompt, example = docstring.partition(">>>")
    text = re.sub(r"(?m)^(Args|Returns|Yields|Raises):\n((?:    .*\n?)+)", format_section, text)
    text = re.sub(r"(?m)^(Returns|Yields|Raises): ", r"**\1:** ", text)
    text = re.sub(r"(?<!`)``(?!`)", "`", text)
    return f"{text}```pycon\n{prompt}{example}\n```" if prompt else text


def format_section(match):
    """Format `name: description` entries as a list, and any other section as a paragraph."""
    title, body = match[1], textwrap.dedent(match[2])
    entries, count = re.subn(r"(?m)^(\*{0,2}\w+(?:, \*{0,2}\w+)*): ", r"- `\1`: ", body)
    if not (count and entries.startswith("- `")):
        return f"**{title}:** {body}"
    return ("" if title == "Args" else f"**{title}:**\n\n") + entries.replace("\n    ", "\n  ")


def format_entry(name, item):
    call = "" if name == "Status" else f"`{name}{format_signature(item)}`\n\n"
    text = f"### `{name}`\n\n{call}{convert_to_markdown(inspect.getdoc(item))}\n"
    members = vars(item).items() if inspect.isclass(item) and name != "Status" else []
    methods = [
        format_method(method_name, method)
        for method_name, method in members
        if inspect.isfunction(method) and method.__doc__ and not method_name.startswith("_")
    ]
    return text + "\n" * bool(methods) + "".join(methods)


def format_method(name, method):
    """Format a list item with the docstring, including its sections but not its examples."""
    description = convert_to_markdown(inspect.getdoc(method).partition(">>>")[0].rstrip())
    return f"- `.{name}{format_signature(method)}`: {textwrap.indent(description, '  ').lstrip()}\n"


def build_reference():
    sections, seen = (
        ["# API reference\n\nBuilt from the docstrings by `docs/build_api.py`.\n"],
        set(),
    )
    for suffix in MODULES:
        module = importlib.import_module(f"sufl_jax{suffix}")
        local_names = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        sections.append(
            f"## `{module.__name__}`\n\n{convert_to_markdown(inspect.getdoc(module))}\n"
        )
        for name in sorted(getattr(module, "__all__", local_names), key=str.lower):
            item = getattr(module, name)
            if callable(item) and name[0] != "_" and item not in seen:
                seen.add(item)
                sections.append(format_entry(name, item))
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build_reference(), encoding="utf-8")
