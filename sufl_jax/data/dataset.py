"""The dataset record that every loader returns, and its splits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from sufl_jax.core import validation
from sufl_jax.core.sample_kind import KINDS
from sufl_jax.core.splits import (
    assign_folds,
    encode_labels,
    is_class_in_other_groups,
    make_validation_mask,
    rank_within_class,
)
from sufl_jax.core.summary import set_summary_repr
from sufl_jax.core.windowing import Windowing
from sufl_jax.data.duplicates import group_duplicates
from sufl_jax.runtime import memory

SEGMENT_MARKER = ", stretch "  # in the name of a group that is a segment of a recording


class TargetFormat(NamedTuple):
    """The input format of a fitted extractor, to which a reader converts; see `InputSpec`."""

    shape: tuple[int, ...]
    pictures: str | None = None
    columns: tuple[str, ...] = ()
    recordings: Windowing | None = None

    def check_kind(self, kind: str) -> None:
        """Raise ValueError unless the extractor's samples are of `kind`."""
        if (expected := KINDS[min(len(self.shape), len(KINDS)) - 1]) != kind:
            raise ValueError(
                f"the extractor was fitted on samples of kind {expected!r} and shape {self.shape}, "
                f"but these samples are of kind {kind!r}"
            )


@set_summary_repr
class Dataset(NamedTuple):
    """Training and test samples with their labels and metadata.

    Args:
        x_train: Training samples, `[n, ...]`.
        y_train: Training labels, `[n]`.
        x_test: Test samples, `[m, ...]`; empty if the source has no test set.
        y_test: Test labels, `[m]`.
        x_unlabeled: Unlabeled samples, `[u, ...]`, or None.
        columns: The feature names of a table.
        pictures: How images were resized: `"fitted"` (padded), `"stretched"`, or `"ink"`
            (characters that were also cropped and inverted).
        train_groups: Each training sample's group, such as its patient or recording.
        test_groups: Each test sample's group.
        train_names: Each training sample's path or 1-based index in the source.
        test_names: Each test sample's path or 1-based index.
        recordings: The windowing parameters, if the samples are windows of recordings.
        train_starts: Each training window's first time step in its recording.
        ignored_columns: The indices of the non-feature columns that were dropped.
        kind: The sample kind, such as `"table"` or `"signal"`; None infers it.
    """

    x_train: Shaped[np.ndarray, "n ..."]
    y_train: Shaped[np.ndarray, " n"]
    x_test: Shaped[np.ndarray, "m ..."]
    y_test: Shaped[np.ndarray, " m"]
    x_unlabeled: Shaped[np.ndarray, "u ..."] | None = None
    columns: tuple[str, ...] = ()
    pictures: str | None = None
    train_groups: Shaped[np.ndarray, " n"] | None = None
    test_groups: Shaped[np.ndarray, " m"] | None = None
    train_names: Shaped[np.ndarray, " n"] | None = None
    test_names: Shaped[np.ndarray, " m"] | None = None
    recordings: Windowing | None = None
    train_starts: Int[np.ndarray, " n"] | None = None
    ignored_columns: tuple[int, ...] | None = None  # None until `drop_non_features` has run
    kind: str | None = None

    @classmethod
    def from_training_set(cls, x: np.ndarray, y: np.ndarray) -> Dataset:
        """Return a dataset with training samples `x`, labels `y` and an empty test set."""
        return cls(x, y, x[:0], y[:0])

    def hold_out(self, seed: int = 0) -> Dataset:
        """Return a copy whose test set is a stratified 20% of the training set, drawn by `seed`.

        Any previous test set is dropped. Groups and duplicates are never divided between the sets.
        """
        data = self.in_stretches()
        groups = group_duplicates(data.x_train, data.train_groups)
        return data.split(make_validation_mask(np.asarray(data.y_train), seed, groups))

    def folds(self, count: int, seed: int = 0) -> Iterator[Dataset]:
        """Yield `count` cross-validation splits, drawn by `seed` and grouped as in `hold_out`.

        Raises ValueError if there are fewer than `count` groups or distinct samples.
        """
        data = self.in_stretches(validation.check_integer(count, "the fold count", 2))
        groups = group_duplicates(data.x_train, data.train_groups)
        fold = assign_folds(np.asarray(data.y_train), count, seed, groups)
        if fold.max() + 1 < count:
            unit = "samples" if groups is None else "groups or distinct samples"
            raise ValueError(f"{fold.max() + 1} {unit} are too few for {count} folds")
        return (data.split(fold == index) for index in range(count))

    def in_stretches(self, count: int = 5) -> Dataset:
        """Divide the only recording of a class into up to `count` segments, each one group.

        Windows at the boundaries are dropped, so that segments are one window length apart.
        """
        if self.train_starts is None or self.train_groups is None:
            return self
        _, targets = np.unique(self.y_train, return_inverse=True)
        group_ids = np.unique(self.train_groups, return_inverse=True)[1]
        window, starts = self.x_train.shape[1], self.train_starts
        ends = np.zeros(len(group_ids), int)
        np.maximum.at(ends, group_ids, starts + 2 * window)
        counts = np.minimum(count, ends[group_ids] // (3 * window))  # at least one window each
        is_single = ~is_class_in_other_groups(targets, group_ids) & (counts > 1)
        if not is_single.any():
            return self
        first = starts * counts // ends[group_ids]
        last = (starts + 2 * window - 1) * counts // ends[group_ids]
        segment_names = np.char.add(self.train_groups, SEGMENT_MARKER + first.astype(str))
        data = self._replace(train_groups=np.where(is_single, segment_names, self.train_groups))
        return data.only(~is_single | (first == last))

    def split(self, is_test: Bool[np.ndarray, " n"]) -> Dataset:
        """Return a copy whose test set is the training samples in the mask `is_test`.

        Raises ValueError if the mask selects no sample.
        """
        if not is_test.any():  # report invalid samples or labels first
            memory.check_finite(self.x_train, "the samples")
            encode_labels(self.y_train, len(is_test))
            raise ValueError(
                "too few samples for a test set: at least one class requires three samples "
                "which are not all duplicates or in one group"
            )
        test = self.only(is_test)
        return self.only(~is_test)._replace(
            x_test=test.x_train,
            y_test=test.y_train,
            test_groups=test.train_groups,
            test_names=test.train_names,
        )

    def subset(self, per_class: int, seed: int = 0) -> Dataset:
        """Return a copy with at most `per_class` training samples per class, drawn by `seed`."""
        return self.only(rank_within_class(self.y_train, seed)[0] < per_class)

    def only(self, kept: Bool[np.ndarray, " n"]) -> Dataset:
        """Return a copy with only the training samples in the boolean mask `kept`."""
        for name in ("train_groups", "train_starts"):
            if (values := getattr(self, name)) is not None and len(values) != len(kept):
                raise ValueError(
                    f"{name} has length {len(values)}; expected {len(kept)}, one per sample"
                )
        return self._replace(
            train_starts=None if self.train_starts is None else self.train_starts[kept],
            x_train=memory.concatenate_rows([np.asarray(self.x_train)], kept),
            y_train=self.y_train[kept],
            train_groups=None if self.train_groups is None else np.asarray(self.train_groups)[kept],
            train_names=get_sample_names(self.train_names, len(kept))[kept],
        )


def get_sample_names(names: np.ndarray | None, count: int) -> Shaped[np.ndarray, " count"]:
    """Return `names`, or 1-based indices if `names` is None or its length is not `count`."""
    return names if names is not None and len(names) == count else np.arange(1, count + 1)
