"""The reports as self-contained HTML pages. Jinja escapes all sample and class names."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Int, Shaped
from PIL import Image

from sufl_jax.core.patches import add_channel_axis
from sufl_jax.core.sample_kind import resolve_kind
from sufl_jax.data.dataset import Dataset
from sufl_jax.evaluation.outcome import Outcome
from sufl_jax.inputs.range_validation import measure_inputs
from sufl_jax.inputs.spec import InputSpec
from sufl_jax.pipeline.clustering import Clustering
from sufl_jax.pipeline.model import Model
from sufl_jax.reporting.summary import format_caveats
from sufl_jax.runtime.atomic_files import atomic_write

MAX_ERROR_COUNT, MAX_PAIR_COUNT, MAX_TABLE_CLASSES = 48, 15, 20
THUMBNAIL_SIZE, CURVE_WIDTH, MAX_MEMBER_COUNT = 192, 160, 12


def write_page(
    path: Path,
    title: str,
    model: Model,
    outcome: Outcome,
    samples: Shaped[np.ndarray, "m ..."],
    figures: dict[str, bytes],
) -> None:
    """Write the HTML report of `outcome` to `path`. `figures` maps names to PNG bytes."""
    inputs, confidence = model.extractor.inputs, outcome.confidence
    error_indices = np.flatnonzero(~outcome.is_correct)
    errors = [
        {
            "name": outcome.names[row],
            "true": outcome.true[row],
            "label": outcome.answers.labels[row],
            "probability": confidence[row],
            "image": _encode_thumbnail(samples[row], inputs) if len(inputs.shape) == 3 else None,
        }
        for row in error_indices[
            np.argsort(-confidence[error_indices], kind="stable")[:MAX_ERROR_COUNT]
        ]
    ]
    classes, counts = outcome.confusion()
    true, predicted = np.nonzero(counts * ~np.eye(len(counts), dtype=bool))
    frequent = np.argsort(-counts[true, predicted], kind="stable")[:MAX_PAIR_COUNT]
    pairs = zip(true[frequent], predicted[frequent], strict=True)
    _render_page(
        path,
        "page.html",
        title=title,
        outcome=outcome,
        caveats=format_caveats(outcome),
        novel=float(np.mean(outcome.answers.novelty > 1)),
        hyperparameters=model.describe_settings(),
        classes=classes.tolist(),
        counts=counts.tolist() if len(classes) <= MAX_TABLE_CLASSES else None,
        pairs=[(classes[row], classes[column], counts[row, column]) for row, column in pairs],
        errors=errors,
        error_count=len(error_indices),
        figures={name: _encode_data_url(content) for name, content in figures.items()},
    )


def write_cluster_page(
    path: Path,
    title: str,
    result: Clustering,
    names: Sequence[object],
    data: Dataset,
    source_indices: Int[np.ndarray, " m"],
) -> None:
    """Write each cluster's size and most typical members to `path`.

    `data.x_train[i]` belongs to `names[source_indices[i]]`; a recording shows its middle window.
    """
    samples, clusters = data.x_train, []
    kind = resolve_kind(samples.shape, data.kind or ("signal" if data.recordings else None))
    inputs = measure_inputs(add_channel_axis(samples, (1, 1))) if kind == "image" else None

    def describe_member(index: int) -> dict[str, Any]:
        rows = np.flatnonzero(source_indices == index)
        sample = samples[rows[len(rows) // 2]]
        return {
            "name": names[index],
            "typicality": result.typicality[index],
            "image": _encode_thumbnail(sample, inputs) if inputs else None,
            "curves": [] if inputs else _format_curves(sample),
        }

    order = np.argsort(-result.typicality, kind="stable")
    for cluster in np.unique(result.clusters):
        members = order[result.clusters[order] == cluster]
        clusters.append((len(members), [*map(describe_member, members[:MAX_MEMBER_COUNT])]))
    _render_page(path, "clusters.html", title=title, clusters=clusters, total=len(names))


def _format_curves(sample: Shaped[np.ndarray, "T ..."]) -> list[str]:
    """Return SVG points for the first channels of `sample`, each scaled to its own 40-unit row."""
    curves = []
    for row, values in enumerate(np.asarray(sample, float).reshape(len(sample), -1).T[:3]):
        heights = 40 * row + 38 - 36 * (values - values.min()) / (np.ptp(values) or 1)
        bins = np.array_split(heights, min(len(heights), CURVE_WIDTH))  # keeps the envelope
        pairs = zip(np.linspace(0, CURVE_WIDTH, len(bins)), bins, strict=True)
        curves.append(" ".join(f"{x:.0f},{y.min():.1f} {x:.0f},{y.max():.1f}" for x, y in pairs))
    return curves


def _render_page(path: Path, template: str, **values: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template(template).render(values)
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))  # file names may be invalid Unicode


def _encode_thumbnail(sample: Shaped[np.ndarray, "H W ..."], inputs: InputSpec) -> str:
    """Encode `sample` as a data URL, scaled to the training range. Use channel 0 unless RGB."""
    pixels = np.atleast_3d(np.asarray(sample, float))
    low, high = (inputs.adjustment.unscale_values(bound) for bound in (inputs.low, inputs.high))
    if inputs.has_range:
        pixels = 255 * (pixels - low.min()) / (high.max() - low.min() or 1)
    pixels = pixels.clip(0, 255).round().astype(np.uint8)
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(content := io.BytesIO(), "PNG")
    return _encode_data_url(content.getvalue())


def _encode_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
