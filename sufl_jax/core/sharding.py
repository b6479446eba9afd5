"""Sharding rows across devices and processes, and communication between processes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

from sufl_jax.core.binding import STATIC
from sufl_jax.core.devices import get_all_devices, get_local_devices
from sufl_jax.core.validation import AnyArray, is_tracing


def make_row_sharding(devices: list[jax.Device]) -> NamedSharding:
    """Return the sharding that splits the first axis evenly across `devices`."""
    return NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec("rows"))


def put_rows(rows: PyTree) -> PyTree:
    """Shard the host arrays `rows` across local devices; their count must divide the row count."""
    sharding = make_row_sharding(devices) if len(devices := get_local_devices()) > 1 else None
    return jax.device_put(rows, sharding, may_alias=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedRows:
    """An array of `count` rows, padded to equal shards on all devices of all processes."""

    padded: Shaped[Array, "M ..."]
    count: int = field(metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.padded.shape[1:]

    def __len__(self) -> int:
        return self.count


def shard_rows(rows: Shaped[AnyArray, "N ..."]) -> PyTree:
    """Return `rows` in float32, sharded across all devices for `sum_tiles` or `unpad_shards`."""
    if len(devices := get_all_devices()) == 1 or is_tracing():
        return jnp.asarray(rows, jnp.float32)
    sharding, size = make_row_sharding(devices), math.ceil(len(rows) / len(devices))
    if isinstance(rows, jax.Array) and not rows.is_fully_addressable:
        return ShardedRows(jax.device_put(rows.astype(jnp.float32), sharding), len(rows))
    host = np.asarray(rows)
    check_replicated(host, "rows")

    def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        assert index is not None
        shard = host[min(index[0].start, len(host) - 1) : index[0].stop]
        return pad_rows(np.asarray(shard, np.float32), size)

    shape = (size * len(devices), *host.shape[1:])
    return ShardedRows(jax.make_array_from_callback(shape, sharding, read_shard), len(host))


def pad_rows[A: AnyArray](rows: A, length: int, mode: str = "edge") -> A:
    """Pad axis 0 of `rows` to `length` with the padding `mode`; copy only if the length differs."""
    if len(rows) == length:
        return rows
    xp: ModuleType = np if isinstance(rows, np.ndarray) else jnp
    return xp.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1), mode=mode)


def unpad_shards(tree: PyTree) -> PyTree:
    """Replace each `ShardedRows` in `tree` with its unpadded sharded array, inside `jit`."""

    def unpad_node(node: PyTree) -> PyTree:
        if not isinstance(node, ShardedRows):
            return node
        sharding = NamedSharding(jax.typeof(node.padded).sharding.mesh, PartitionSpec("rows"))
        return lax.with_sharding_constraint(node.padded[: node.count], sharding)

    return jax.tree.map(unpad_node, tree, is_leaf=lambda node: isinstance(node, ShardedRows))


def find_mesh(tree: PyTree) -> AbstractMesh | None:
    """Return the first multi-device mesh in `tree` whose axes are all automatic, or None."""
    for leaf in jax.tree.leaves(tree):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.size > 1 and set(mesh.axis_types) == {AxisType.Auto}:
            return mesh
    return None


def replicate_tree(tree: PyTree) -> PyTree:
    """Replicate `tree` on every device, inside `jit`, so that every process can read it."""
    if (mesh := find_mesh(tree)) is None:
        return tree
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def move_to_one_device(tree: PyTree) -> PyTree:
    """Convert the replicated arrays in `tree` to uncommitted arrays on the default device."""
    if jax.device_count() == 1:
        return tree
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), tree)


def map_shards(function: Callable[[PyTree], PyTree], rows: PyTree, mesh: AbstractMesh) -> PyTree:
    """Apply `function` to each shard of the edge-padded `rows` on `mesh`; concatenate results."""
    length = mesh.size * math.ceil(len(jax.tree.leaves(rows)[0]) / mesh.size)
    spec = PartitionSpec(mesh.axis_names)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return mapped(jax.tree.map(lambda array: pad_rows(array, length), rows))


def get_local_slice(num_rows: int) -> slice:
    """Return the slice of `num_rows` rows that is assigned to this process."""
    index, count = jax.process_index(), jax.process_count()
    if num_rows < count:
        raise ValueError(f"the row count {num_rows} is below the process count {count}")
    return slice(index * num_rows // count, (index + 1) * num_rows // count)


def all_gather(tree: PyTree) -> PyTree:
    """Return `tree` from all processes as host arrays, stacked along a new first axis."""
    tree = jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    if jax.process_count() == 1:
        return tree
    # Bytes preserve 64-bit values, which JAX would truncate and a TPU would emulate.
    local_bytes = jax.tree.map(lambda leaf: leaf.ravel().view(np.uint8), tree)
    return jax.tree.map(
        lambda rows, leaf: np.ascontiguousarray(rows).view(leaf.dtype).reshape(-1, *leaf.shape[1:]),
        multihost_utils.process_allgather(local_bytes),
        tree,
    )


def all_reduce(tree: PyTree) -> PyTree:
    """Return the sum of `tree` over all processes as host arrays; they add in float32."""
    if (count := jax.process_count()) > 1:
        devices = [jax.local_devices(process_index=index)[0] for index in range(count)]

        def stack_leaf(leaf: AnyArray) -> Array:
            shard = jax.device_put(leaf.astype(np.float32)[None], devices[jax.process_index()])
            shape, sharding = (count, *leaf.shape), make_row_sharding(devices)
            return jax.make_array_from_single_device_arrays(shape, sharding, [shard])

        tree = _sum_stacks(jax.tree.map(stack_leaf, tree))
    return jax.device_get(tree)


@jax.jit
def _sum_stacks(stacks: PyTree) -> PyTree:
    return replicate_tree(jax.tree.map(lambda stack: stack.sum(axis=0), stacks))


def gather_shards(local_rows: np.ndarray, indices: np.ndarray | slice, count: int) -> np.ndarray:
    """Assemble `count` rows from each process's `local_rows` at its disjoint `indices`."""
    rows = np.zeros((count, *local_rows.shape[1:]), local_rows.dtype)
    rows[indices] = local_rows
    return all_reduce(rows)


def broadcast_decision(decision: bool) -> bool:
    """Return the `decision` of process 0, since rounding can differ between processes."""
    return bool(all_gather(np.bool_(decision))[0])


def broadcast_tree(tree: PyTree) -> PyTree:
    """Return `tree` with the device arrays of process 0, as rounding differs between processes."""
    if jax.process_count() == 1:
        return tree

    def broadcast_leaf(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array):
            return leaf
        return jnp.asarray(multihost_utils.broadcast_one_to_all(np.asarray(leaf)))

    return jax.tree.map(broadcast_leaf, tree)


def check_replicated(array: AnyArray, name: str) -> None:
    """Raise ValueError, naming `name`, if sampled elements of `array` differ between processes."""
    if jax.process_count() == 1:
        return
    flat_indices = np.random.default_rng(0).integers(array.size, size=1024)
    indices = np.unravel_index(flat_indices, array.shape)
    sizes, values = all_gather((np.float32(array.size), array[indices].astype(np.float32)))
    if np.ptp(sizes) or np.ptp(values, axis=0).max() > 1e-3 * np.abs(values).max():
        raise ValueError(
            f"the processes received different {name}; pass every process the same data and key"
        )
