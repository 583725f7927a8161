"""One of two processes that hold a global array between them. `test_sharding` starts both."""

import math
import sys

import jax
import numpy as np
import pytest

from nnreshape import BatchError, batch_jit

port, rank = map(int, sys.argv[1:])
address = f"127.0.0.1:{port}"
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

from cases import CASES  # noqa: E402  (nothing may start a backend before `initialize`)

sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
checked = 0
for case in CASES:
    whole = np.arange(8 * math.prod(case.sample), dtype=np.float32).reshape(8, *case.sample)
    x = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    y = case.layer(x)
    assert not y.is_fully_addressable
    for piece in y.addressable_shards:
        np.testing.assert_array_equal(piece.data, case.reference(whole)[piece.index])
        checked += 1

step = batch_jit(lambda x: (x - x.sum(0), x.max()), sharding=sharding)
for size in (1, 5, 16, 21):
    whole = np.arange(2.0 * size).reshape(size, 2)
    centred, most = step(whole)
    np.testing.assert_array_equal(centred, whole - whole.sum(0))
    assert most == whole.max()
for own_part in (np.full((4, 2), rank), np.ones((4 + 20 * rank, 2))):
    with pytest.raises(BatchError, match="make_array_from_process_local_data"):
        step(own_part)
assert step(jax.make_array_from_process_local_data(sharding, np.full((4, 2), rank)))[1] == 1

bare = batch_jit(lambda x: (x.sum(0) * x.shape[1], x.max()))
for shape in ((4, 3), (12, 5), (8, 9), (4, 2)):
    whole = np.arange(float(math.prod(shape))).reshape(shape)
    scaled, most = bare(jax.make_array_from_callback(shape, sharding, whole.__getitem__))
    np.testing.assert_array_equal(scaled, whole.sum(0) * shape[1])
    assert most == whole.max()
assert "2 compilations" in bare.explain_compilations()
print(f"{checked} shards agree")
