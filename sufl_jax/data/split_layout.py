"""Infer training, validation, test and unlabeled splits from directory and array names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sufl_jax.data.tables.text import split_words

Role = Literal["train", "validation", "test", "unlabeled"]

ROLE_PATTERNS: dict[Role, str] = {  # in priority order: test_unlabeled is a test set
    "test": "test(ing|s)?|tst|pred(ict(ions?)?)?|holdout",
    "unlabeled": "(un|no|non)label(l?ed|s)?|unsup(ervised)?",
    "train": "train(ing|val)?|trn",
    "validation": "val(id(ate|ation)?)?|dev(el(opment)?)?|eval(uation)?",
}
AFFIX = "(data|sets?|dataset|images?|imgs?|pics|files|dir|split)?"
CLASSES_FLAG = "--folders-are-classes"


def infer_role(name: str) -> Role | None:
    """Return the split role that `name`, such as `training_set` or `ValData`, denotes, or None."""
    text = re.sub(r"\b(un|no|non) (?=label)", r"\1", " ".join(split_words(name)))
    roles = [r for r, p in ROLE_PATTERNS.items() if re.search(rf"\b{AFFIX}({p}){AFFIX}\b", text)]
    return None if not roles or {"train", "test"} <= set(roles) else roles[0]


def assign_splits[Item](
    items: Iterable[tuple[Role, Item]],
) -> tuple[list[Item], list[Item], list[Item]]:
    """Partition `items` by role into training, test and unlabeled lists.

    Validation items are added to the training list if test items exist, else to the test list.
    """
    by_role: dict[Role, list[Item]] = {role: [] for role in ROLE_PATTERNS}
    for role, item in items:
        by_role[role].append(item)
    if by_role["test"]:
        return by_role["train"] + by_role["validation"], by_role["test"], by_role["unlabeled"]
    return by_role["train"], by_role["validation"], by_role["unlabeled"]


def infer_role_from_path(file: Path, root: Path) -> Role:
    """Return the role of the outermost split directory between `root` and `file`, or train."""
    roles = map(infer_role, file.relative_to(root).parts[:-1])
    return next(filter(None, roles), "train")


class SplitDirectory(NamedTuple):
    """A split's `role`, directory `path` and `files`; `classes` maps class names to files."""

    role: Role
    path: Path
    files: list[Path]
    classes: dict[str, list[Path]]


def find_split_directories(
    directory: Path, files: Sequence[Path], as_classes: bool = False, needs_labels: bool = True
) -> list[SplitDirectory]:
    """Group the `files` under `directory` by split. Top-level classes form one training split.

    `as_classes` treats every subdirectory as a class.
    If not `needs_labels`, an ambiguity that affects only the classes raises no error.
    """
    children = _group_by_subdirectory(directory, files)
    if as_classes:
        return [SplitDirectory("train", directory, list(files), children)]
    roles = {name: role for name in children if (role := infer_role(name))}
    split_roles = {name: role for name, role in roles.items() if role != "unlabeled"}
    class_names = [name for name in children if name not in roles]
    names = [*split_roles, *class_names]
    nested = {n: set(_group_by_subdirectory(directory / n, children[n])) for n in names}

    are_distinct = len(set(split_roles.values())) == len(split_roles)
    if split_roles and not class_names and (any(nested.values()) or are_distinct):
        return [s for n in roles for s in _build_splits(roles[n], directory / n, children[n])]
    splits = _build_splits("train", directory, files)
    # An extracted archive may wrap everything in a single directory.
    name = class_names[0] if len(class_names) == 1 and not split_roles else None
    if name and nested[name] and len(children[name]) == len(splits[0].files):
        inner = find_split_directories(directory / name, children[name], needs_labels=needs_labels)
        return inner + splits[1:]
    if ambiguous := _find_ambiguous_names(split_roles, nested, needs_labels):
        listing = ", ".join(ambiguous[:6]) + ", ..." * (len(ambiguous) > 6)
        raise ValueError(
            f"{directory} is ambiguous: {listing} can be classes or splits; arrange splits as "
            f"train/CLASS and test/CLASS with no sibling sample directory, or pass {CLASSES_FLAG}"
        )
    for name, role in split_roles.items():
        negation = re.compile(rf"(in|not?)[\W_]?{re.escape(name)}", re.I)
        has_opposite = any(map(negation.fullmatch, class_names))
        if (
            class_names
            and role != "train"
            and not (_list_unrecognized_tokens(name) or has_opposite)
        ):
            raise ValueError(
                f"{directory / name} is ambiguous: it can be a class or the {role} split. "
                f"For a split, use train/CLASS and {name}/CLASS, or move it out of {directory}; "
                f"for a class, pass {CLASSES_FLAG}"
            )
    return splits


def _group_by_subdirectory(directory: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    depth = len(directory.parts)
    groups: dict[str, list[Path]] = {}
    for file in files:
        if len(components := file.parts) > depth + 1:
            groups.setdefault(components[depth], []).append(file)
    return groups


def _build_splits(role: Role, directory: Path, files: Sequence[Path]) -> list[SplitDirectory]:
    """Return the `role` split of `files` at `directory`, then one per unlabeled subdirectory."""
    children = _group_by_subdirectory(directory, files)
    if list(children) == [directory.name] and len(children[directory.name]) == len(files):
        return _build_splits(role, directory / directory.name, files)  # seg_train/seg_train/CLASS
    extra = {name: children.pop(name) for name in list(children) if infer_role(name) == "unlabeled"}
    if role != "train" or not extra:
        return [SplitDirectory(role, directory, list(files), children)]
    unlabeled = [SplitDirectory("unlabeled", directory / n, extra[n], {}) for n in extra]
    excluded = {file for paths in extra.values() for file in paths}
    remaining = [file for file in files if file not in excluded]
    return [SplitDirectory(role, directory, remaining, children), *unlabeled]


def _list_unrecognized_tokens(name: str) -> list[str]:
    words = split_words(name)
    return [word for word in words if not (infer_role(word) or re.fullmatch(AFFIX, word))]


def _find_ambiguous_names(
    split_roles: Mapping[str, Role], nested: dict[str, set[str]], needs_labels: bool
) -> list[str]:
    """Return the directory names in `nested` that can denote either splits or classes."""
    counts = Counter(inner for names in nested.values() for inner in names)
    repeated = {inner for inner, count in counts.items() if count > 1}
    has_nested_test = any(infer_role(inner) in ("test", "validation") for inner in repeated)
    if repeated and (needs_labels or split_roles or has_nested_test):
        return sorted(nested, key=lambda name: not nested[name] & repeated)
    # train and test, or seg_train and seg_test, are a pair; bullet_train and test_tube are not.
    train_words = [
        _list_unrecognized_tokens(name) for name, role in split_roles.items() if role == "train"
    ]
    other_words = [
        _list_unrecognized_tokens(name) for name, role in split_roles.items() if role != "train"
    ]
    is_paired = any(words in train_words for words in other_words)
    is_uneven = any(nested[name] for name in split_roles) and not all(nested.values())
    return sorted(nested, key=lambda n: n not in split_roles) if is_paired or is_uneven else []
