"""Compile the library's main programs for an H100 without a GPU, and estimate their cost.

Nothing is executed or autotuned, so every figure is an estimate. This needs the extra ``cuda``.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from tabulate import tabulate

import sufl_jax as sufl
from experiments.benchmarks import plain
from experiments.benchmarks.hlo_cost import estimate_cost
from experiments.common import generate_images, log_message
from experiments.kernels import extraction as extraction_kernel
from experiments.kernels import objective as objective_kernel
from sufl_jax.classifiers import hinge
from sufl_jax.classifiers.centered_rows import center_rows
from sufl_jax.classifiers.kernel import gram
from sufl_jax.classifiers.kernel.gaussian import Points
from sufl_jax.core.devices import ACCELERATOR, get_byte_dtype, use_profile
from sufl_jax.core.products import matmul
from sufl_jax.extractors import dilated
from sufl_jax.extractors.embedding import Embedding
from sufl_jax.preprocessing.normalization import normalize_rows
from sufl_jax.runtime.streaming import Blocks

# The H100 SXM, in the text format of XLA's `GpuTargetConfigProto`.
TARGET = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
PLAIN, RANDOM = "plain formula", {"learner": "random", "num_patches": 1000}
NAMES = {"bf16_bf16_f32_x3": "bf16×3", "bf16_bf16_f32_x6": "bf16×6"}
OBJECTIVE = "paper: objective, N=100,000, K=800"
EXTRACTION = "paper: extraction, 2,000 images, K=800"
# Half of what the float32 programs of version 0.3.0 move, by the same cost model.
MAX_BYTES = {OBJECTIVE: 1.17e9, EXTRACTION: 11.3e9}


class Program(NamedTuple):
    """Calls `(function, *arguments)` by name, which compute the same result."""

    variants: dict[str, tuple]
    trip_count: float = 1  # of the loops whose length depends on the data


def create_h100_sharding():
    """Return a sharding on an H100 that exists only as a compilation target."""
    fields = " ".join(f"{name}: {value}" for name, value in TARGET.items())
    config = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 }} runtime_version {{ major: 13 }} "
        f"gpu_device_info {{ {fields} }}"
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_program(sharding, profile, function: Callable, *arguments):
    """Compile `function` with `profile`; only the shapes and dtypes of `arguments` are used."""
    specs = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(leaf), sharding=sharding),
        arguments,
    )
    with use_profile(profile), jax.default_matmul_precision("highest"):
        return jax.jit(function).lower(*specs).compile()


def make_spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def extract_with_vmap(extractor, samples):
    return jax.vmap(extractor)(samples.astype(np.float32))


def build_extraction(extractor, samples, trip_count=1):
    arguments = extractor, samples
    variants = {"sufl": (sufl.extract_features, *arguments), PLAIN: (extract_with_vmap, *arguments)}
    return Program(variants, trip_count)


def build_paper_programs():
    filters, patches = make_spec(800, 108), make_spec(100_000, 108)
    yield OBJECTIVE, Program({
        "sufl": (jax.value_and_grad(sufl.objectives.sparse_filtering), filters, patches),
        PLAIN: (plain.compute_value_and_grad, filters, patches),
        "Pallas": (objective_kernel.compute_value_and_grad, filters, patches),
    })  # fmt: skip

    layer = sufl.fit_layer(
        jax.random.key(0), generate_images(24).x_train, num_filters=800, **RANDOM
    )
    batch = make_spec(2000, 32, 32, 3, dtype=np.uint8)
    yield EXTRACTION, Program({
        "sufl": (sufl.extract_features, layer, batch),
        PLAIN: (partial(plain.extract_features, patch_size=6), filters, batch),
        "Pallas": (extraction_kernel.extract_features, layer, batch),
    })  # fmt: skip


def build_feature_programs(scale):
    key, images = jax.random.key(0), generate_images(24).x_train
    batch = make_spec(count := 2000 // scale, 32, 32, 3, dtype=np.uint8)
    sizes = {"num_filters": max(16, 64 // scale), "components": max(16, 96 // scale)}
    fast = sufl.fit_second_order(key, images, mirror=True, **sizes, **RANDOM)
    yield f"fast: extraction, {count:,} images", build_extraction(fast, batch)

    width = jax.eval_shape(lambda image: fast(image), make_spec(32, 32, 3)).size
    embedding = Embedding(fast, sufl.bind(normalize_rows), make_spec(width, 512), make_spec(512))
    yield f"embedding: extraction, {count:,} images", build_extraction(embedding, batch)
    views = make_spec(18_432 // scale, 3072 // scale)
    yield "embedding: covariance of {:,}×{:,} views".format(*views.shape), Program({
        "sufl": (lambda rows: matmul(rows.T, rows), views),
        PLAIN: (lambda rows: rows.T @ rows, views),
    })  # fmt: skip

    signals = np.random.default_rng(0).normal(size=(16, 4096 // scale, 1))
    extractor = sufl.fit_extractor(key, signals, recipe="signal", learner="random", spectral=False)
    with use_profile(ACCELERATOR):
        block_count = np.ceil(dilated.Taps(*extractor.reading).positions / dilated.get_block_size())
    yield (
        f"signal: extraction, {count:,} signals of {signals.shape[1]:,} steps",
        build_extraction(extractor, make_spec(count, *signals.shape[1:]), block_count.mean()),
    )


def sum_hinge_terms(coefs, features, targets, weights):
    params, tile_size = (
        (coefs, sufl.bind(normalize_rows), 0.0),
        hinge.get_tile_size(len(features.T)),
    )
    return Blocks(features).sum(
        hinge.sum_hinge_terms, params, targets, weights, tile_size=tile_size
    )


def compute_ridge_moments(features, mean, gains):
    rows = center_rows(features, sufl.bind(normalize_rows), mean, gains)
    return matmul(rows.T, rows)


def build_classifier_programs(scale):
    count, width = 50_000 // scale, 9506 // scale
    features, coefs = (
        make_spec(count, width, dtype=np.float16),
        (make_spec(10, width), make_spec(10)),
    )
    columns = make_spec(count, dtype=np.int32), make_spec(count)
    signs = make_spec(count, 10)
    yield f"svm: loss and gradient, {count:,}×{width:,} features", Program({
        "sufl": (sum_hinge_terms, coefs, features, *columns),
        PLAIN: (jax.value_and_grad(plain.compute_hinge_loss), coefs, features, signs),
    })  # fmt: skip

    block = make_spec(count := 8192 // scale, width := 3200 // scale)
    yield f"ridge: moments of {count:,}×{width:,} features", Program({
        "sufl": (compute_ridge_moments, block, make_spec(width), make_spec(count)),
        PLAIN: (plain.compute_moments, block),
    })  # fmt: skip

    rows = make_spec(count := gram.MAX_BLOCK_SIZE // scale, 8192)
    points = Points(rows.update(dtype=np.int8), make_spec(count), make_spec(count))
    yield f"kernel: block of {count:,} rows of 8,192 features", Program({
        "sufl": (lambda *pair: gram.quantize_kernel(*pair, 1.0, get_byte_dtype()), points, points),
        PLAIN: (plain.compute_gaussian_kernel, rows, rows),
    })  # fmt: skip


def estimate_programs(small=False):
    """Return the cost of each variant of each program; `small` shrinks all but the paper's."""
    sharding, scale, results = create_h100_sharding(), 8 if small else 1, {}
    others = *build_feature_programs(scale), *build_classifier_programs(scale)
    for title, program in [*build_paper_programs(), *others]:
        log_message(f"compiling {title}")
        for name, call in program.variants.items():
            profile = ACCELERATOR._replace(tensor_cores=name != PLAIN)
            compiled = compile_program(sharding, profile, *call)
            cost = estimate_cost(compiled.as_text(), program.trip_count)
            cost["temporary_bytes"] = compiled.memory_analysis().temp_size_in_bytes
            if name == "Pallas":  # the HLO does not show a Pallas kernel's products
                cost |= dict.fromkeys(
                    ["flops_by_precision", "tensor_core_fraction", "estimated_seconds"]
                )
            results.setdefault(title, {})[name] = cost
    return results


def list_missed_targets(results):
    """Return the programs above `MAX_BYTES`, or with products off the tensor cores."""
    costs = {title: results[title]["sufl"] for title in MAX_BYTES}
    return [
        title
        for title, cost in costs.items()
        if cost["bytes_moved"] > MAX_BYTES[title] or cost["tensor_core_fraction"] < 0.99
    ]


def format_estimates(results):
    """Return `results` as a Markdown table."""
    rows = []
    for title, variants in results.items():
        for name, cost in variants.items():
            flops, seconds = cost["flops_by_precision"] or {}, cost["estimated_seconds"]
            fractions = {NAMES.get(p, p): n / sum(flops.values()) for p, n in flops.items()}
            rows.append([
                title if name == "sufl" else "",
                name,
                cost["kernel_launches"],
                round(cost["bytes_moved"] / 1e6),
                round(cost["temporary_bytes"] / 1e6),
                ", ".join(f"{p} {f:.0%}" for p, f in sorted(fractions.items()) if f >= 0.005),
                seconds and 1000 * seconds,
            ])  # fmt: skip
    headers = "Program", "", "Launches", "MB moved", "MB temporary", "Products", "Estimated ms"
    return tabulate(rows, headers, "github", intfmt=",", floatfmt=".2f")
