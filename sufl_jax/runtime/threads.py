"""Thread pools that inherit the caller's context variables and JAX configuration."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import cache, partial

import jax
from threadpoolctl import ThreadpoolController

from sufl_jax.core import jax_compat
from sufl_jax.core.devices import get_profile, is_single_cpu, use_profile
from sufl_jax.core.tracing import Compiled
from sufl_jax.runtime.resource_limits import get_core_limit, get_memory_budget, trim_heap

THREAD_BYTES = 400_000_000  # memory reserved for each thread's chunk and temporaries
_get_controller = cache(ThreadpoolController)
compile_for_one_core = partial(Compiled, options=jax_compat.SINGLE_CORE_OPTIONS)


def get_thread_count() -> int:
    """Return the number of threads that the core limit and the memory budget allow."""
    memory_limit = get_memory_budget() // THREAD_BYTES
    return max(1, min(get_core_limit(), get_profile().host_threads, memory_limit))


@contextmanager
def map_in_threads[T](function: Callable[[int], T], starts: Sequence[int]) -> Iterator[Iterator[T]]:
    """Yield `map(function, starts)`, computed in a thread pool that is joined on any exit."""
    if len(starts) == 1:  # starting a thread takes longer than most small jobs
        yield map(function, starts)
        return
    pool = ThreadPoolExecutor(get_thread_count())
    try:
        yield pool.map(_bind_context(function), starts)
    finally:
        pool.shutdown(cancel_futures=True)
    trim_heap()


def map_blocks[T](function: Callable[[int], T], starts: Sequence[int]) -> Iterator[T]:
    """Yield `map(function, starts)`, in threads on a single CPU device, otherwise serially.

    Collective operations must run in the same order on all devices.
    """
    if is_single_cpu():
        with map_in_threads(function, starts) as results:
            yield from results
    else:
        yield from map(function, starts)


def limit_blas_threads() -> AbstractContextManager:
    """Limit BLAS to one thread, because its idle threads would spin and compete with XLA's."""
    return _get_controller().limit(limits=1, user_api="blas")


def _bind_context[T](function: Callable[[int], T]) -> Callable[[int], T]:
    """Wrap `function` in the current context variables and JAX configuration, for a new thread."""
    context, settings, profile = copy_context(), jax.config.values, use_profile.value

    def run_in_context(start: int) -> T:
        with (
            use_profile(profile),
            jax.default_device(settings["jax_default_device"]),
            jax.enable_x64(settings["jax_enable_x64"]),
            jax.default_matmul_precision(settings["jax_default_matmul_precision"]),
        ):
            return context.copy().run(function, start)

    return run_in_context
