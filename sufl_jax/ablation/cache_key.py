"""Cache keys of ablation cells: a hash of the method's trace, or of the user's source files."""

import functools
import hashlib
import io
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import jax
import numpy as np

from sufl_jax.core.binding import OptionError
from sufl_jax.core.devices import CPU, get_local_devices, use_profile
from sufl_jax.core.jax_compat import call_without_dead_code
from sufl_jax.core.progress import set_context
from sufl_jax.core.tracing import OPAQUE, hash_trace
from sufl_jax.data import Dataset
from sufl_jax.extractors.extraction import extract_features
from sufl_jax.inputs.training_rows import TrainingRows, augment_samples
from sufl_jax.optimize.callbacks import mute_callbacks
from sufl_jax.pipeline.options import Method
from sufl_jax.registry import resolve_classifier
from sufl_jax.runtime.checkpoints import compute_digest
from sufl_jax.runtime.resource_limits import BUDGET

Key = Callable[[], str]  # called again after a run, which may import more user modules
UUID = re.compile("[0-9a-f]{32}")


def make_method_key(method: Method, data: Dataset) -> Key:
    """Return a cache key function for `method` on `data`; identical traces have equal keys."""
    advice, is_custom = [], not resolve_classifier(method.classifier).calibrates

    def compute_scores(key: jax.Array, samples: jax.Array) -> object:
        advice.append((extractor := method.extractor(key, samples)).advice)
        rows = TrainingRows(samples, np.unique(data.y_train, return_inverse=True)[1], None)
        augmented, targets, *_ = augment_samples(key, rows, method.copies, extractor.patch_size)
        features = extract_features(extractor, augmented)
        return method.classifier(features, targets)(features) if is_custom else features

    # Without unused computation, such as a control's views, equal controls merge.
    compute_without_dead_code = partial(call_without_dead_code, compute_scores)
    samples = jax.ShapeDtypeStruct(np.shape(data.x_train), np.float32)
    try:
        with _use_reference_machine(), mute_callbacks():
            trace = hash_trace(compute_without_dead_code, jax.random.key(0), samples)
    except OptionError:
        raise
    except Exception:  # NumPy rejects tracers with many error types; real errors recur in the run
        trace = OPAQUE
    if trace.startswith(OPAQUE):
        components = method.extractor, method.classifier, method.copies, method.class_weight
        return lambda: compute_source_key(components)
    options = "" if is_custom else compute_source_key(method.classifier, with_files=False)
    return lambda: f"{trace} {advice} {options} {method.class_weight}"


@contextmanager
def _use_reference_machine() -> Iterator[None]:
    """Trace for one CPU with unlimited memory, so that every machine computes the same keys."""
    with use_profile(CPU), jax.default_device(get_local_devices()[0]), set_context(BUDGET, 2**60):
        yield


def compute_data_key(data: Dataset) -> str:
    """Hash `data` without its file paths, which differ between the copies on a cluster's nodes."""
    groups = [data.train_groups, data.test_groups]
    indices = [None if g is None else np.unique(g, return_inverse=True)[1] for g in groups]
    data = data._replace(train_groups=None, test_groups=None, train_names=None, test_names=None)
    return compute_digest((data, indices), with_backend=False)


def compute_source_key(value: object, *, with_files: bool = True) -> str:
    """Hash `value` and, if `with_files`, the user's loaded source files and their variables."""
    loaded = sorted(sys.modules.copy().items()) if with_files else []
    modules = [module for name, module in loaded if _is_user_module(name, module)]
    digest = hashlib.sha256()
    try:
        for module in modules:
            digest.update(Path(module.__file__ or "").read_bytes() + _pickle_variables(module))
        with ExitStack() as stack:
            for module in modules:  # pickle functions by value, with the globals they reference
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            digest.update(_StablePickler.dumps(value))
    except Exception:  # an unpicklable value disables caching
        return OPAQUE
    return digest.hexdigest()


class _StablePickler(cloudpickle.Pickler):
    """A pickler for hashing, whose output does not depend on the process."""

    by_value = True

    @classmethod
    def dumps(cls, value: object, by_value: bool = True) -> bytes:
        pickler = cls(file := io.BytesIO())
        pickler.by_value = by_value
        pickler.dump(value)
        return file.getvalue()

    def persistent_id(self, value: Any) -> object:
        """Remove the effects of string interning and of the hash seed."""
        if type(value) in (set, frozenset):
            return sorted(self.dumps(item, self.by_value) for item in value)
        return bytearray(value, "utf-8", "surrogatepass") if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value) if self.by_value else NotImplemented
        if not (isinstance(value, type) and isinstance(reduced, tuple)):
            return reduced
        # cloudpickle gives each class that it pickles by value a random UUID.
        arguments = [a for a in reduced[1] if not (type(a) is str and UUID.fullmatch(a))]
        return reduced[0], tuple(arguments), *reduced[2:]


def _is_user_module(name: str, module: ModuleType) -> bool:
    names = getattr(module, "__dict__", {})
    is_library, is_alias = name.split(".")[0] == "sufl_jax", names.get("__name__") != name
    return not (is_library or is_alias) and _is_user_file(names.get("__file__") or "")


@functools.cache
def _is_user_file(name: str) -> bool:
    file = Path(name)
    installed = {"site-packages", "dist-packages"} & {*file.parts}
    in_stdlib = file.is_relative_to(sysconfig.get_path("stdlib"))
    return file.suffix == ".py" and not (installed or in_stdlib) and file.is_file()


def _pickle_variables(module: ModuleType) -> bytes:
    """Pickle the variables of `module` and its classes. cloudpickle serializes `__main__`."""
    scopes = [] if module.__name__ == "__main__" else [vars(module)]
    classes = [value for scope in scopes for value in scope.values() if isinstance(value, type)]
    scopes += [dict(vars(value)) for value in classes if value.__module__ == module.__name__]
    pickled = []
    for name, value in (item for scope in scopes for item in scope.items() if item[0][:2] != "__"):
        with suppress(Exception):  # modules, locks and open files cannot be pickled
            pickled.append(_StablePickler.dumps((name, value), by_value=False))
    return b"".join(pickled)
