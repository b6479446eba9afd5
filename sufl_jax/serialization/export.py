"""Export of a model as a standalone program from input samples to probabilities or novelty."""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sufl_jax.classifiers.prediction import compute_probabilities
from sufl_jax.core.devices import ACCELERATOR, CPU, use_full_precision, use_profile
from sufl_jax.extractors.extraction import fold_layers
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.pipeline.model import REFIT_MESSAGE, Model
from sufl_jax.runtime.atomic_files import atomic_write
from sufl_jax.runtime.outputs import check_not_model
from sufl_jax.runtime.resource_limits import format_bytes
from sufl_jax.serialization.privacy import warn_of_stored_samples

MAX_MODEL_BYTES = 500_000_000  # 8-bit arrays may be widened to float32; both formats allow 2 GB
PLATFORMS = ("cpu", "cuda", "tpu")
MAX_ROUNDING = 0.005  # float32's spacing at the inputs, as a fraction of their range
# The GPU that loads an export is unknown, so it may have little memory and no bfloat16 units.
ACCELERATOR_PROFILE = ACCELERATOR._replace(tile_floats=2**27, tensor_cores=False)
MAX_TILE_SIZE = 128  # samples per tile on an accelerator; a single sample costs one tile
JAX_EXPORT_LIFETIME = timedelta(days=180)  # JAX guarantees six months
RESIZE_RULES = {
    "fitted": "scale to fit with the aspect ratio kept; center; pad with the border's median",
    "stretched": "scale to the full size, distorting by at most 2; center; pad any rest with the "
    "border's median",
    "ink": "make the ink bright on zero; crop to it; scale to fit with the aspect ratio kept; "
    "center; pad with 0",
}
Network = Callable[[Float[Array, "n ..."]], Float[Array, "n ..."]]


def export(path: str | Path, model: Model) -> dict[str, Any]:
    """Write `Model.predict_proba` as a standalone program that accepts any batch size.

    Args:
        path: The output file: ONNX if it ends in ``.onnx``, otherwise the `jax.export` format.
        model: A `Model`. If it was fitted without labels, the program is `Model.novelty`.

    Returns:
        A description of the input and output, which an ONNX file also stores as metadata.

    Raises:
        ValueError: The model is too large, or the program would not reproduce its probabilities.
    """
    if not isinstance(model, Model) or not (model.svm or model.neighbours):
        raise ValueError("model must be a Model with a classifier or novelty to be exported")
    if model.svm and model.svm.sharpness is None:
        raise ValueError(REFIT_MESSAGE)
    if model.neighbours is not None and model.neighbours.axes is None:
        model = replace(model, neighbours=None)  # format 3 stores training rows there
    size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(model))
    if size > MAX_MODEL_BYTES:
        raise ValueError(
            f"model size {format_bytes(size)} exceeds the export limit of "
            f"{format_bytes(MAX_MODEL_BYTES)}; fit a kernel classifier with fewer landmarks"
        )
    check_not_model(Path(path).expanduser())
    _check_float32_precision(model.extractor.inputs)
    description = _describe_export(model)
    if Path(path).suffix.lower() == ".onnx":
        content = _convert_to_onnx(model, description)
    else:
        content = _convert_to_stablehlo(model)
        description["jax_version"] = jax.__version__
        description["loadable_until"] = (
            f"{date.today() + JAX_EXPORT_LIFETIME} with newer JAX releases, and later with this "
            "one; keep the model file to export again"
        )
    with atomic_write(path) as file:
        file.write(content)
    warn_of_stored_samples(path, model)
    return description


def _check_float32_precision(inputs: InputSpec) -> None:
    if not inputs.has_range:
        return
    low, high = (np.atleast_1d(inputs.interpolate_range(np.array(bound))) for bound in (0, 1))
    with np.errstate(all="ignore"):
        spacing = np.spacing(np.maximum(abs(low), abs(high)).astype(np.float32))
    is_exact = spacing <= MAX_ROUNDING * np.where(high > low, high - low, np.inf)
    if not is_exact.all():
        index = int(is_exact.argmin())
        name = repr(inputs.columns[index]) if inputs.columns else index + 1
        raise ValueError(
            f"an export's input is float32, which cannot resolve column or channel {name} in "
            f"{low[index]:.12g}..{high[index]:.12g}; subtract its offset or rescale it, and refit"
        )


def _describe_export(model: Model) -> dict[str, Any]:
    inputs, windowing = model.extractor.inputs, model.extractor.inputs.recordings
    axes = {"table": "n, column", "signal": "n, time, channel"}
    description: dict[str, Any] = {
        "input": ["n", *inputs.shape],
        "output": "probabilities" if model.svm else "novelty",
        "pictures": inputs.pictures,
        "columns": model.columns or inputs.columns or (windowing.columns if windowing else ()),
        "ignored_columns": inputs.ignored_columns,
        "kind": inputs.kind,
        "dtype": "float32",
        "axes": axes.get(inputs.kind, "n, height, width, channel"),
    }
    if inputs.has_range:
        description["range"] = [inputs.interpolate_range(np.array(e)).tolist() for e in (0, 1)]
    if inputs.kind == "image":
        from_files = {1: "gray (ITU-R 601 luma)", 3: "RGB"}.get(inputs.shape[-1])
        description["channels"] = (inputs.pictures and from_files) or "as in the training samples"
    if inputs.pictures:
        description["resize"] = (
            f"{RESIZE_RULES[inputs.pictures]}. Interpolate bilinearly with antialiasing, as "
            "Pillow's Image.resize(size, BILINEAR) does and OpenCV's INTER_LINEAR does not"
        )
    if inputs.kind == "signal":
        description["sampling_rate_hz"] = windowing and windowing.rate
        description["channels"] = description["columns"] or "as in the training samples"
    if windowing:
        description["hop"] = windowing.hop
        description["windows"] = (
            f"of a recording of up to {windowing.clip} samples, the one with the most energy; "
            "pad a shorter one with its last value"
            if windowing.clip
            else "one every hop; repeat a shorter recording"
        )
    if model.svm is None:
        return description | {"novel": "novelty > 1"}
    return description | {
        "classes": model.classes.tolist(),
        "decision_weights": model.decision_weights.tolist(),
        "label": "classes[argmax(probabilities * decision_weights)]",
        "flattens_novel_samples": model.neighbours is not None,
    }


def _build_network(
    model: Model, extractor: Callable[[Array], Array], tile_size: int = 1
) -> Network:
    svm, detector, adjustment = model.svm, model.neighbours, model.extractor.inputs.adjustment

    def predict_sample(sample: Float[Array, "..."]) -> Float[Array, "..."]:
        with use_full_precision():
            sample = sample if adjustment.is_identity else jnp.asarray(adjustment(sample))
            features = extractor(sample).reshape(1, -1)
            novelty = None if detector is None else detector(features)
            if svm is None:
                return jnp.asarray(novelty)[0]
            return jnp.asarray(compute_probabilities(svm, svm(features), novelty))[0]

    def predict_tiles(samples: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
        count, *shape = samples.shape
        tile_count = (count + tile_size - 1) // tile_size
        indices = jnp.minimum(jnp.arange(tile_count * tile_size), count - 1)
        tiles = samples[indices].reshape(tile_count, tile_size, *shape)
        outputs = jax.lax.map(jax.vmap(predict_sample), tiles)
        return outputs.reshape(tile_count * tile_size, *outputs.shape[2:])[:count]

    # Shapes are static inside `lax.map`; jax2onnx confuses a symbolic dimension with others.
    return predict_tiles if tile_size > 1 else lambda samples: jax.lax.map(predict_sample, samples)


def _convert_to_stablehlo(model: Model) -> bytes:
    extractor, sample_shape = model.extractor, model.extractor.inputs.shape

    def run_on_cpu(samples: Array) -> Array:
        with use_profile(CPU):
            return _build_network(model, fold_layers(extractor))(samples)

    def run_on_accelerator(samples: Array) -> Array:
        with use_profile(ACCELERATOR_PROFILE):
            tile_size = min(MAX_TILE_SIZE, extractor.estimate_tile_size(sample_shape))
            return _build_network(model, fold_layers(extractor), tile_size)(samples)

    def run_network(samples: Array) -> Array:
        return jax.lax.platform_dependent(samples, cpu=run_on_cpu, default=run_on_accelerator)

    shape = (*jax.export.symbolic_shape("n"), *sample_shape)
    exported = jax.export.export(jax.jit(run_network), platforms=PLATFORMS)
    return bytes(exported(jax.ShapeDtypeStruct(shape, np.float32)).serialize())


def _convert_to_onnx(model: Model, description: dict[str, Any]) -> bytes:
    try:
        import onnx_ir.passes.common
        from jax2onnx import to_onnx
        from onnxruntime import InferenceSession
    except ImportError as error:
        raise ValueError(
            'ONNX requires an extra: pip install ".[onnx]" in the repository'
        ) from error
    inputs = model.extractor.inputs
    network = _build_network(model, model.extractor)
    noise = np.random.default_rng(0).random((3, *inputs.shape))
    samples = np.float32(inputs.interpolate_range(noise) if inputs.has_range else noise)
    weights = model.decision_weights if model.svm else 1
    expected = np.log(np.asarray(jax.jit(network)(samples)) * weights + 1e-6)
    try:  # jax2onnx can convert incorrectly, so its output is verified against JAX
        names: dict[str, Any] = {
            "input_names": ["samples"],
            "output_names": [description["output"]],
        }
        with use_profile(CPU._replace(scatters=False)):  # unsupported by jax2onnx
            graph = to_onnx(network, [("n", *inputs.shape)], return_mode="ir", **names)
        # Without these passes, ONNX Runtime warns about every unused constant in a loop.
        onnx_ir.passes.common.LiftSubgraphInitializersToMainGraphPass()(graph)
        onnx_ir.passes.common.RemoveUnusedNodesPass()(graph)
        graph.metadata_props["sufl_jax"] = json.dumps(description, default=str)
        content = onnx_ir.to_proto(graph).SerializeToString()
        session = InferenceSession(content, providers=["CPUExecutionProvider"])
        actual = session.run(None, {"samples": samples})[0] * weights
        tolerance = 0.01 * (np.ptp(expected, axis=1).max() if model.svm else 1) + 1e-5
        np.testing.assert_allclose(np.log(actual + 1e-6), expected, atol=tolerance)
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"jax2onnx cannot convert this model ({cause}); export it to a .jax file instead"
        ) from error
    return content
