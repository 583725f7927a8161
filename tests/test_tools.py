"""JAX's own tools take a layer as they take `jnp.transpose`, and elsewhere the kernels stay on."""

import einops
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import (
    arange,
    assert_same,
    cpu_only,
    declared_jit,
    list_primitives,
    make_mesh,
    read_output,
    start_python,
)
from jax.experimental import jet, layout, sparse
from jax.experimental import pallas as pl
from jax.experimental.pallas import fuser

import nnreshape as nr
from nnreshape import layers as nl

LAYER, UNPATCHIFY = nl.Patchify(16), nl.Unpatchify(16, 64)
LARGE, TINY = (8, 64, 64, 3), (1, 16, 32, 3)


def reference(x):
    return einops.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=16, q=16)


def uses_cpu_kernel(function, *args):
    return "LayoutConstraint" in jax.jit(function).lower(*args).as_text()


@pytest.fixture(params=[TINY, LARGE], ids=["tiny", "large"])
def x(request):
    return jnp.asarray(arange(request.param))


@pytest.mark.parametrize("layer", [LAYER, jax.jit(LAYER)], ids=["bare", "jitted"])
def test_jet(layer, x):
    jax.jit(layer)(x)
    primal, (series,) = jet.jet(layer, (x,), ((2 * x,),))
    assert_same(primal, reference(x))
    assert_same(series, 2 * reference(x))


def test_sparsify(x):
    matrix = x.reshape(-1, 96)
    layer, stored = nl.Rearrange("a (b c) -> (c b a)", c=3), sparse.BCOO.fromdense(matrix)
    assert_same(sparse.sparsify(layer)(stored).todense(), layer(matrix))


def test_pallas_kernel_exports_for_a_tpu():
    layer, x = nl.Rearrange("a b c -> (b a) c"), jnp.asarray(arange((16, 8, 256)))
    shape = jax.ShapeDtypeStruct((128, 256), x.dtype)

    def kernel(source, target):
        target[...] = layer(source[...])

    assert_same(pl.pallas_call(kernel, shape, interpret=True)(x), layer(x))
    exported = jax.export.export(jax.jit(pl.pallas_call(kernel, shape)), platforms=["tpu"])(x)
    assert "tpu_custom_call" in exported.mlir_module()


def test_pallas_fuser(x):
    fused, values, _ = fuser.get_fusion_values(LAYER, x)
    assert "nnreshape_linear_op" not in str(jax.make_jaxpr(fused)(values, x))


def test_explicit_layout(x):
    layer = nl.Permute((0, 3, 1, 2))
    row_major = layout.Layout((0, 1, 2, 3))
    assert_same(
        jax.jit(layout.explicit_layout(layer, in_layouts=(row_major,)))(x), x.transpose(0, 3, 1, 2)
    )


def test_small_array_gets_standard_primitives():
    for layer in (LAYER, nl.Patchify(3, stride=1), nl.Upsample(2)):
        assert "nnreshape_linear_op" not in list_primitives(layer, arange(TINY))


@cpu_only
def test_portable_holds_even_for_a_function_that_jit_has_seen():
    function, x = jax.jit(lambda x: LAYER(x) + LAYER(constant)), arange(LARGE)
    constant = jnp.asarray(x)
    assert "nnreshape_linear_op" in str(jax.make_jaxpr(function)(x))
    with nr.portable():
        assert "nnreshape_linear_op" not in str(jax.make_jaxpr(function)(x))
        assert_same(function(x), 2 * reference(x))
    assert "nnreshape_linear_op" in str(jax.make_jaxpr(function)(x))


@cpu_only
@pytest.mark.parametrize(
    "function",
    [
        jax.grad(lambda x: LAYER(x).var()),
        jax.vmap(LAYER),  # each image alone is too small for a kernel
        jax.checkpoint(LAYER),
        jax.grad(lambda x: jax.checkpoint(jax.jit(LAYER))(x).var()),
        nnx.jit(lambda x: LAYER(x)),
        lambda x: jax.lax.map(LAYER, x[None]),
        lambda x: jax.lax.cond(x.sum() > 0, LAYER, LAYER, x),
        lambda y: jax.vjp(UNPATCHIFY, reference(y))[1](y),
    ],
)
def test_kernels_stay_on_under_the_usual_transformations(function):
    assert uses_cpu_kernel(function, arange(LARGE))


@cpu_only
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_mesh_of_one_device_keeps_the_kernels(kind):
    mesh = make_mesh(kind, data=1)
    a = arange(LARGE)
    with jax.set_mesh(mesh):
        x = jax.device_put(a, jax.P("data"))
        assert uses_cpu_kernel(LAYER, x)
        assert_same(LAYER(x), reference(a))
        assert_same(jax.jit(jax.grad(lambda x: (LAYER(x) ** 2).sum() / 2))(x), a)
        assert jax.typeof(LAYER(x)).sharding.spec[0] == jax.typeof(x).sharding.spec[0]
        step = declared_jit(lambda x: LAYER(x).max(0), sharding=jax.P("data"))
        assert "LayoutConstraint" in step.lower(a).as_text()
        assert_same(step(a[:7]), reference(a[:7]).max(0))


def test_eval_shape_starts_no_backend():
    code = (
        "import jax; from nnreshape.layers import *; "
        "layer = Chain(Pad(2), Upsample(2), Permute((0, 2, 1, 3)), Patchify(8, stride=4)); "
        "jax.eval_shape(layer, jax.ShapeDtypeStruct((8, 64, 64, 3), 'float32')); "
        "jax.config.update('jax_num_cpu_devices', 3); print(len(jax.devices('cpu')))"
    )
    assert read_output(start_python("-c", code)) == "3\n"


def test_profiler_sees_the_name_of_the_layer(x):
    text = jax.jit(lambda x: LAYER(x) + 1).lower(x).as_text(debug_info=True)
    assert "/Patchify/" in text
