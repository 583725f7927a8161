"""Strict JAX flags, and eight CPU devices so that sharding is tested on any machine."""

import gc
import os

import jax
import pytest
from poison import poison_padding

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_legacy_prng_key", "error")
# Compilation is most of the run time, and LLVM's optimizations are half of that. XLA's own passes
# still run. The MNIST script and `make sweep` compile as users do.
jax.config.update("jax_disable_most_optimizations", "NNRESHAPE_SWEEP" not in os.environ)
gc.set_threshold(100_000)  # JAX's caches make each full collection slow


def pytest_collection_finish():
    gc.freeze()  # so that no collection visits the imported modules


@pytest.fixture
def compilations():
    """A list that grows by one with each XLA compilation."""
    events = []

    def record_event(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def poison(monkeypatch):
    poison_padding(monkeypatch.setattr)
