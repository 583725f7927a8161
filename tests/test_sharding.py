import itertools
import math
import random
import re
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import CASES
from helpers import (
    arange,
    assert_same,
    make_mesh,
    read_output,
    sample_axes,
    sample_reshape,
    start_python,
)
from jax import P
from jax.sharding import AxisType, NamedSharding

import nnreshape as nr
from nnreshape import layers as nl

KINDS = [AxisType.Explicit, AxisType.Auto]


def shard(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def list_collectives(function, x, **options):
    text = jax.jit(function, **options).lower(x).compile().as_text()
    return re.findall(r"all-gather|all-to-all|all-reduce|collective-permute|reduce-scatter", text)


def list_specs(mesh, shape):
    """Every way to lay all the axes of `mesh` on an array of this shape."""
    for names in itertools.permutations(mesh):
        for indices in itertools.combinations_with_replacement(range(len(shape)), len(names)):
            spec = [
                tuple(n for n, p in zip(names, indices, strict=True) if p == a)
                for a in range(len(shape))
            ]
            if all(
                size % math.prod(mesh[n] for n in on) == 0
                for size, on in zip(shape, spec, strict=True)
            ):
                yield [on or None for on in spec]


def get_shard_elements(array, mesh, spec):
    indices = NamedSharding(mesh, P(*spec)).devices_indices_map(array.shape)
    return {device: set(array[index].flat) for device, index in indices.items()}


def sample_cases(kind, seed, count):
    """A sharded input, a layer, its result, and by brute force whether no data need be sent."""
    rng = random.Random(seed)
    while count:
        sizes = rng.choice(
            [{"a": 8}, {"a": 2}, {"a": 2, "b": 4}, {"a": 2, "b": 2}, {"a": 1, "b": 2}]
        )
        x = arange(
            [rng.choice([0, 1, 1, 2, 2, 3, 4, 4, 6, 8, 8, 16]) for _ in range(rng.randint(1, 3))]
        )
        if not (options := list(list_specs(sizes, x.shape))):
            continue
        count -= 1
        mesh, spec = make_mesh(kind, **sizes), rng.choice(options)
        layers, y = [], x
        for _ in range(rng.choice([0, 1, 1, 2])):
            shape = sample_reshape(rng, y.shape)
            axes = sample_axes(rng, len(shape))
            layers += nl.Reshape(shape), nl.Permute(axes)
            y = y.reshape(shape).transpose(axes)
        y = y.reshape(sample_reshape(rng, y.shape))
        held = get_shard_elements(x, mesh, spec)
        real = {name: size for name, size in sizes.items() if size > 1}
        local = not x.size or any(
            get_shard_elements(y, mesh, s) == held for s in list_specs(real, y.shape)
        )
        yield shard(x, mesh, *spec), nl.Chain(*layers, nl.Reshape(y.shape)), y, local


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_no_collective_whenever_brute_force_finds_a_local_result(kind, seed):
    local_cases = 0
    for x, layer, expected, local in sample_cases(kind, seed, 80):
        if local:
            local_cases += 1
            assert not list_collectives(layer, x), (layer, x.shape, x.sharding)
        try:
            assert_same(layer(x), expected)
        except nr.ShardingError:
            assert not local
            assert kind == AxisType.Explicit
    assert local_cases > 25


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.layer))
def test_every_layer_keeps_a_sharded_batch_local(case, kind):
    mesh, a = make_mesh(kind, data=4, model=2), arange((4, *case.sample))
    x, y = shard(a, mesh, "data"), case.reference(a)
    result = case.layer(x)
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), y.ndim)
    assert_same(result, y)
    mapped = jax.shard_map(case.layer, mesh=mesh, in_specs=P("data"), out_specs=P("data"))

    def transformed(x):
        result, pull_back = jax.vjp(case.layer, x)
        return pull_back(result)[0], jax.vmap(lambda row: case.layer(row[None])[0])(x), mapped(x)

    with jax.set_mesh(mesh):
        assert not list_collectives(transformed, x)
        for actual, expected in zip(
            jax.jit(transformed)(x), (case.compute_gradient(a, y), y, y), strict=True
        ):
            assert_same(actual, expected)


def test_sharding_that_tracing_cannot_see_adds_no_collective():
    sharding = NamedSharding(make_mesh(AxisType.Auto, w=4), P(None, None, "w"))
    assert not list_collectives(
        nl.Permute((0, 3, 1, 2)), arange((8, 64, 64, 3)), in_shardings=sharding
    )


def test_mesh_axis_of_one_device_stays_on_the_batch():
    mesh = make_mesh(AxisType.Explicit, data=1)
    x = shard(arange((4, 2, 2, 3)), mesh, "data")
    assert jax.typeof(nl.Unsqueeze(0)(x)).sharding.spec == P(None, "data", None, None, None)
    assert jax.typeof(nl.Patchify((2, 1))(x)).sharding.spec == P("data", None, None)


@pytest.mark.parametrize(
    "call",
    [
        nl.Flatten(0),
        nl.Patchify(2),
        nl.Patchify(2, stride=1),
        nl.Pad((0, (1, 0))),
        nl.Pad((0, 9), mode="wrap"),
        nl.Roll(1, 2),
        lambda x: nr.view(x)[:, :, 1:].materialize(),
        lambda x: nr.unpack(x, [3, 5], "b h * c"),
    ],
)
def test_error_names_the_axis_and_the_hint(call):
    x = shard(arange((2, 4, 8, 3)), make_mesh(AxisType.Explicit, w=4), None, None, "w")
    with pytest.raises(
        nr.ShardingError, match=r"axis 2 is sharded.*reshard.*out_sharding"
    ) as caught:
        call(x)
    assert (caught.value.axis, caught.value.mesh_axis, caught.value.input_shape) == (
        2,
        "w",
        x.shape,
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", KINDS)
def test_out_sharding_is_honoured(kind, order):
    mesh, a = make_mesh(kind, d=4), arange((3, 8))
    sharding, expected = NamedSharding(mesh, P("d")), a.reshape((4, 6), order=order)
    for x, target in [
        (shard(a, mesh, None, "d"), P("d")),
        (shard(a, mesh, None, "d"), sharding),
        (a, sharding),
    ]:
        layer = nl.Reshape((4, 6), order=order, out_sharding=target)
        for y in (layer(x), jax.jit(layer)(x)):
            assert y.sharding.is_equivalent_to(sharding, 2)
            assert_same(y, expected)
        assert_same(nl.Chain(layer, nl.Permute((1, 0)))(x), expected.T)
    with jax.set_mesh(mesh):
        assert nr.reshape(a, (4, 6), out_sharding=P("d")).sharding.is_equivalent_to(sharding, 2)
        assert_same(jax.grad(lambda x: (layer(x) * expected).sum())(shard(a, mesh, None, "d")), a)


@pytest.mark.parametrize("spec", [P("other"), P(None, "d"), P(None, None, "d")])
def test_out_sharding_that_does_not_fit_is_typed(spec):
    x = shard(arange((24,)), make_mesh(AxisType.Explicit, d=4), "d")
    with pytest.raises(nr.ShardingError, match="does not fit"):
        nr.reshape(x, (4, 6), out_sharding=spec)


def test_batch_sharded_over_two_mesh_axes_stays_so():
    a = arange((8, 4, 6))
    y = nl.Reshape((None, 6, 4))(shard(a, make_mesh(AxisType.Explicit, a=2, b=4), ("a", "b")))
    assert y.sharding.spec == P(("a", "b"), None, None)
    assert_same(y, a.reshape(8, 6, 4))


@pytest.mark.parametrize("kind", KINDS)
def test_replicated_token_joins_a_sharded_batch(kind):
    mesh, a, token = make_mesh(kind, data=4), arange((4, 2, 3)), arange((3,))

    def join(x):
        tokens, shapes = nr.pack([nr.repeat(token, "d -> b d", b=4), x], "b * d")
        return tokens, nr.rearrange(
            [nr.unpack(tokens, shapes, "b * d")[1], a], "n b t d -> b n t d"
        )

    x = shard(a, mesh, "data")
    assert not list_collectives(join, x)
    for tokens, stack in (join(x), jax.jit(join)(x)):
        assert tokens.sharding.is_equivalent_to(x.sharding, 3)
        assert_same(tokens, np.concatenate([np.tile(token, (4, 1, 1)), a], 1))
        assert_same(stack, np.stack([a, a], 1))


def sum_partials(x):
    return jax.sharding.reshard(x, P())


@pytest.mark.parametrize("marker", ["reduced", "unreduced"])
def test_reduced_and_unreduced_axes_keep_their_value(marker):
    spec = P("y", **{marker: {"x"}})

    def set_marker(a):
        if marker == "reduced":
            return jax.sharding.reshard(a, spec)
        parts = jax.sharding.reshard(jax.numpy.stack([3 * a, -2 * a]), P("x", "y"))
        weights = jax.sharding.reshard(jax.numpy.ones(2), P("x"))
        return jax.numpy.einsum("k,k...->...", weights, parts, out_sharding=spec)

    with jax.set_mesh(make_mesh(AxisType.Explicit, x=2, y=2)):
        for case in CASES:
            a = arange((2, *case.sample))
            x = jax.jit(set_marker)(a)
            assert_same(sum_partials(case.layer(x)), case.reference(a))
        a = arange((2, 6))
        x = jax.jit(set_marker)(a)
        assert getattr(jax.typeof(nl.Permute((1, 0))(x)).sharding.spec, marker) == {"x"}
        for source in (x, jax.numpy.asarray(a)):
            y = nr.reshape(source, (4, 3), order="F", out_sharding=spec)
            assert getattr(jax.typeof(y).sharding.spec, marker) == {"x"}
            assert_same(sum_partials(y), a.reshape((4, 3), order="F"))


def test_sharded_symbolic_batch_exports():
    mesh = make_mesh(AxisType.Explicit, d=4)
    sharding = NamedSharding(mesh, P("d"))
    spec = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("4*b, 4, 4, 3"), "float32", sharding=sharding
    )
    exported = jax.export.export(jax.jit(nl.Patchify(2)), platforms=["cpu"])(spec)
    a = arange((8, 4, 4, 3))
    assert_same(exported.call(shard(a, mesh, "d")), nl.Patchify(2)(a))


def test_two_processes_run_layers_on_a_global_array():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = Path(__file__).with_name("distributed_worker.py")
    environment = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    workers = [start_python(script, port, rank, **environment) for rank in range(2)]
    try:
        outputs = [read_output(worker) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all(f"{2 * len(CASES)} shards agree" in output for output in outputs)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_long_chain_keeps_its_rows_sharded_forward_and_backward(axis_type):
    mesh = make_mesh(axis_type, data=4)
    layers = [nl.ChannelShuffle(groups) for groups in (4, 6, 10, 4, 6, 10)]
    a = expected = arange((4, 60))
    for layer in layers:
        expected = expected.reshape(4, layer.groups, -1).mT.reshape(4, 60)
    x = shard(a, mesh, "data")
    y, pull_back = jax.vjp(nl.Chain(*layers), x)
    assert_same(y, expected)
    assert y.sharding.is_equivalent_to(x.sharding, 2)
    assert_same(pull_back(y)[0], a)


def test_arrays_that_are_sharded_differently_are_not_joined():
    mesh, a = make_mesh(AxisType.Explicit, data=4), arange((4, 4))
    arrays = [shard(a, mesh, "data", None), shard(a, mesh, None, "data")]
    with pytest.raises(nr.ShardingError, match="Give them one sharding"):
        nr.rearrange(arrays, "n a b -> a b n")
