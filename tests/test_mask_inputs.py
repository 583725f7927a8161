"""`mask_inputs` against a Python loop over the unpadded examples."""

import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import IS_SWEEP, arange, assert_close, assert_same, count_compilations, make_mesh
from jax import lax
from jax.sharding import AxisType
from poison import poison_cotangents

from nnreshape import BatchError, InvalidShapeError, batch_jit, mask_inputs, pad_sequences

# Padded on the right, on the left and with holes, and rows of length 1, 0 and the full length.
MASKS = np.array(
    [list(map(int, row)) for row in ("111000", "000111", "101011", "000100", "000000", "111111")],
    bool,
)
X = np.sin(1.7 * arange((*MASKS.shape, 2)) + 1)
X[~MASKS] = np.resize(np.float32([np.nan, np.inf, -np.inf]), X[~MASKS].shape)
W = np.float32([[0.5, -1], [0.3, 0.8]])


@jax.custom_vjp
def reverse_gradient(x, w):
    return x @ w


reverse_gradient.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: (-g / g.shape[0], saved[0].T @ g + 7)
)


@jax.custom_jvp
def round_straight_through(x):
    return jnp.round(x) + x.sum(0)


round_straight_through.defjvp(
    lambda xs, ts: (round_straight_through(*xs), 3 * ts[0] + (ts[0] / xs[0]).sum(0))
)


def normalize(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def run_rnn(w, x, reverse=False):
    def update(state, row):
        return (state := jnp.tanh(state @ w + normalize(row) @ w)), state

    return lax.scan(update, w[0], x, reverse=reverse)


def convolve(w, x, padding, stride=1):
    kernel, axes = jnp.stack([w, -w.T, w * w]), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x[None], kernel, [stride], padding, dimension_numbers=axes)[0]


def solve_kernel_system(w, x):
    matrix = (x @ w) @ (x @ w).T + jnp.eye(x.shape[0])
    return jnp.linalg.solve(matrix, x), jnp.linalg.cholesky(matrix).sum()


FUNCTIONS = {
    "norm": lambda w, x: normalize(x @ w) * w[0] + jnp.log(x**2) / w[1],
    "mean": lambda w, x: normalize(x.mean(0)) @ w,
    "maximum": lambda w, x: normalize(x.max(0)) @ w,
    "last": lambda w, x: x[-1] @ w,
    "attention": lambda w, x: jax.nn.softmax(x @ w @ x.T, where=jnp.tri(x.shape[0]) > 0) @ x,
    "statistics": lambda w, x: (jnp.median(x @ w), x.var(0), x.argmax(0), jnp.sort(x @ w, 0)),
    "cumulative": lambda w, x: (jnp.cumprod(x @ w, 0), jnp.log(x**2).cumsum(0), (x @ w).prod(0)),
    "shapes": lambda w, x: (jnp.diff(x @ w, axis=0), jnp.concatenate([x[::-1], w, x]).ravel()),
    "rnn": run_rnn,
    "reversed rnn": partial(run_rnn, reverse=True),
    "stack of layers": lambda w, x: lax.scan(
        lambda h, w: (normalize(h @ w - h.max(0) / 2), None), x, jnp.stack([w, w.T])
    )[0],
    "convolutions": lambda w, x: (convolve(w, x, "SAME", 2), convolve(w, x, "VALID")),
    "pooling": lambda w, x: nnx.max_pool(x @ w, (2,), (2,), "SAME"),
    "indexing": lambda w, x: x.at[jnp.array([0, 4])].add(w)[jnp.arange(x.shape[0]) // 2],
    "custom_vjp": lambda w, x: jnp.sin(reverse_gradient(normalize(x), w)),
    "custom_jvp": lambda w, x: jax.nn.relu(round_straight_through(x @ w)),
    "remat and cond": lambda w, x: jax.checkpoint(
        lambda x: lax.cond(x.sum() > 0, normalize, jnp.sin, x @ w)
    )(x),
    "solve": solve_kernel_system,
    "Python arithmetic": lambda w, x: (x @ w / x.shape[0] ** 0.5)[: math.ceil(0.6 * x.shape[0])],
    "Python branch": lambda w, x: x @ w if x.shape[0] % 2 else normalize(x - x.mean(0)) * w[0],
    "branch after pooling": lambda w, x: (
        normalize(x.sum(0)) * w[0] if x.shape[0] % 2 else x.sum(0) @ w
    ),
    "linspace": lambda w, x: x @ w * jnp.linspace(1, 2, x.shape[0])[:, None],
    "inner gradient": lambda w, x: jax.grad(lambda x: jnp.sin(x @ w).sum() ** 2)(x),
}


def compute_loss(results):
    floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
    return sum(jnp.sin(3 * y).sum() for y in floats)


def assert_row_equals(actual, expected, mask):
    """The valid elements are scattered back, or else they come first. The rest is zero."""
    for y, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        layouts = [(*map(slice, reference.shape), ...)]
        if y.shape[:1] == mask.shape and len(reference) == mask.sum():
            is_square = y.shape[1:] == mask.shape
            layouts.append(np.ix_(mask, mask) if is_square else mask)
        candidates = np.zeros((len(layouts), *y.shape), y.dtype)
        for number, layout in enumerate(layouts):
            candidates[number, ...][layout] = reference
        assert any(np.allclose(y, x, 1e-4, 1e-4, True) for x in candidates), (y, reference)


def run_loop(function):
    """For each row the results and the gradients, or None where `function` raises."""

    def compute(w, x):
        return function(w, x), jax.grad(lambda *args: compute_loss(function(*args)), (0, 1))(w, x)

    jitted, rows = jax.jit(compute), []
    for x, mask in zip(X, MASKS, strict=True):
        try:
            rows.append(jitted(W, x[mask]))
        except ValueError, IndexError, TypeError, ZeroDivisionError:
            rows.append(None)
    return rows


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_equal_a_loop(name, monkeypatch):
    function, rows = FUNCTIONS[name], run_loop(FUNCTIONS[name])
    # A row that is NaN in the loop would hide the others, so it is left out of the loss.
    is_finite = np.array([r is not None and np.isfinite(r[1][0]).all() for r in rows])
    is_used = is_finite | np.array([row is None for row in rows])

    def apply(w, x, masks):
        return jax.vmap(lambda x, mask: mask_inputs(function)(w, x, where=(None, mask)))(x, masks)

    def compute_batch_loss(w, x):
        losses = jax.vmap(compute_loss)(
            jax.tree.map(
                lambda y: jnp.where(is_finite[is_used], y.T, 0).T, apply(w, x, MASKS[is_used])
            )
        )
        return losses.sum()

    for is_poisoned in (False, True) if IS_SWEEP else (True,):
        if is_poisoned:
            poison_cotangents(monkeypatch.setattr)
        results, (w_gradient, x_gradient) = jax.jit(
            lambda: (apply(W, X, MASKS), jax.grad(compute_batch_loss, (0, 1))(W, X[is_used]))
        )()
        for index, (row, mask) in enumerate(zip(rows, MASKS, strict=True)):
            actual = jax.tree.map(lambda y, index=index: y[index], results)
            if row is not None:
                assert_row_equals(actual, row[0], mask)
            else:
                floats = [y for y in jax.tree.leaves(actual) if y.dtype.kind == "f"]
                assert all(np.isnan(y).all() or not y[~mask].any() for y in floats)
        expected = np.zeros_like(X)
        for index in np.flatnonzero(is_finite):
            expected[index, MASKS[index]] = rows[index][1][1]
        assert_close(x_gradient, jnp.asarray(expected[is_used]), 1e-3)
        assert_close(w_gradient, sum(rows[i][1][0] for i in np.flatnonzero(is_finite)), 1e-3)


def center(x):
    return x - x.mean(0)


def scatter_rows(function):
    expected = np.zeros_like(X)
    for row, x, mask in zip(expected, X, MASKS, strict=True):
        row[mask] = function(x[mask]) if mask.any() else 0
    return expected


def test_axis_of_the_selection_is_scattered_back_and_others_come_first():
    def function(x):
        return x.cumsum(), x[1:], jnp.ones(x.shape[0] - 1, bool), jnp.outer(x, x)[:, ::-1]

    x, mask = arange((5,)), np.array([0, 1, 0, 1, 1], bool)
    for jit in (lambda f: f, jax.jit):
        total, rest, is_valid, outer = jit(mask_inputs(function))(x, where=mask)
        assert (total.tolist(), rest[:4].tolist()) == ([0, 1, 0, 4, 8], [3, 4, 0, 0])
        assert is_valid.tolist() == [True, True, False, False]
        assert outer[3].tolist() == [0, 12, 0, 9, 3]


def test_count_at_which_the_function_raises_gives_nan():
    masked = jax.jit(mask_inputs(lambda x: (lax.top_k(x, 3), 2 * x)))
    (values, indices), doubled = masked(arange((4,)), where=np.array([1, 0, 0, 1], bool))
    assert (np.isnan(values).all(), indices.tolist()) == (True, [0, 0, 0])
    assert_same(doubled, np.float32([np.nan, 0, 0, np.nan]))


def test_forms_of_where():
    def function(image, batch, scale, other, *, is_negated):
        total = image.sum() + (batch["a"] * batch["b"]).sum() + batch["c"].sum() + other.sum()
        return (-scale if is_negated else scale) * total, image.cumsum(1)

    rows, columns = np.array([1, 0, 1], bool), np.array([0, 1, 1, 0], bool)
    image, batch = arange((3, 4)), dict.fromkeys("abc", arange((3,)))
    where = (rows, columns), {"a": rows, "b": rows, "c": None}, None, image > 9
    total, sums = mask_inputs(function)(image, batch, 2, image, is_negated=True, where=where)
    assert total == -2 * (22 + 4 + 3 + 21)
    assert sums.tolist() == [[0, 1, 3, 0], [0, 0, 0, 0], [0, 9, 19, 0]]


def test_one_mask_does_not_select_from_the_weights_of_an_equinox_module():
    layer = eqx.nn.Linear(2, 6, key=jax.random.key(0))  # its weight has 6 rows too
    actual = mask_inputs(lambda layer, x: layer(x.sum(0)))(layer, X[2], where=MASKS[2])
    assert_close(actual, layer(X[2][MASKS[2]].sum(0)))


def test_integer_that_needs_64_bits_is_not_wrapped_around():
    with pytest.raises(TypeError, match="x64"):
        mask_inputs(jnp.sum)(np.full(6, 2**40), where=MASKS[0])


def test_nnx_scan_carries_the_state_that_the_function_writes():
    ours, theirs = (nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(2))

    @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
    def update(norm, x, mask):
        mask_inputs(norm)(x, where=mask)
        return norm

    update(ours, X[:4], MASKS[:4])
    for x, mask in zip(X[:4], MASKS, strict=False):
        theirs(x[mask])
    assert_close(nnx.state(ours), nnx.state(theirs))


def test_while_loop_terminates_for_a_row_at_which_it_would_raise():
    double = mask_inputs(partial(lax.while_loop, lambda x: x.max() < 100, lambda x: 2 * x))
    result = jax.vmap(double)(np.ones((2, 6), np.float32), where=MASKS[3:5])
    assert result.tolist() == [[0, 0, 0, 128, 0, 0], [0] * 6]


def test_two_masks_of_equal_count_may_be_combined():
    dot = jax.jit(lambda a, b: mask_inputs(jnp.dot)(arange((4,)), arange((4,)), where=(a, b)))
    masks = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [1, 1, 1, 0]], bool)
    assert_same(jnp.stack([dot(masks[0], mask) for mask in masks]), np.float32([1, 3, np.nan]))


def test_batch_norm_over_the_valid_frames_of_a_batch():
    def step(norm, x, where):
        apply = partial(mask_inputs(norm), where=where) if where is not None else norm
        return apply(x)

    ours, theirs = (nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(2))
    y = nnx.jit(step)(ours, X, MASKS)
    assert_close(y[MASKS], step(theirs, X[MASKS], None))
    assert not y[~MASKS].any()
    assert_close(nnx.state(ours), nnx.state(theirs))


def test_dropout_draws_what_it_draws_without_padding():
    ours, theirs = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    for x, mask in zip(X[:3], MASKS, strict=False):
        assert_close(mask_inputs(ours)(x, where=mask)[mask], theirs(x[mask]))


def apply_rows(x, masks):
    return jax.vmap(mask_inputs(lambda x: normalize(center(x) + 1)))(x, where=masks)


def scan_rows(x, masks):
    return lax.map(lambda row: apply_rows(row[0][None], row[1][None])[0], (x, masks))


def nest_masks(x, masks):
    def select_all(x):
        return mask_inputs(lambda x: normalize(center(x) + 1))(x, where=x[:, 0] < 5)

    return jax.vmap(mask_inputs(select_all))(x, where=masks)


def map_inside(x, masks):
    def function(x):
        return jax.vmap(normalize)(jax.jit(jax.vmap(center, 1, 1))(x) + 1)

    return jax.vmap(mask_inputs(function))(x, where=masks)


COMPOSITIONS = {
    "eager": apply_rows,
    "remat": jax.checkpoint(apply_rows),
    "scan": scan_rows,
    "itself": nest_masks,
    "jit and vmap inside": map_inside,
    "batch_jit inside": lambda x, masks: jax.vmap(
        mask_inputs(batch_jit(lambda x: normalize(center(x) + 1)))
    )(x, where=masks),
    "nnx.remat and nnx.vmap": nnx.remat(nnx.vmap(lambda x, m: apply_rows(x[None], m[None])[0])),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_with_value_and_both_derivatives(name):
    def reference(x):
        return normalize(center(x) + 1)

    def compute(x):
        function = partial(lambda masks, x: COMPOSITIONS[name](x, masks), MASKS)
        return *jax.jvp(function, (x,), (x,)), jax.vjp(function, x)[1](x)[0]

    expected = (
        scatter_rows(reference),
        scatter_rows(lambda x: jax.jvp(reference, (x,), (x,))[1]),
        scatter_rows(lambda x: jax.vjp(reference, x)[1](x)[0]),
    )
    assert_close((compute if name == "eager" else jax.jit(compute))(X), expected, 1e-4)


def test_second_derivative():
    def function(x):
        return jnp.sin(x).prod() / x.var()

    x, mask = X[2, :, 0], MASKS[2]
    actual = jax.jit(jax.hessian(partial(mask_inputs(function), where=mask)))(x)
    assert_close(actual[mask][:, mask], jax.hessian(function)(x[mask]), 1e-3)
    assert not actual[~mask].any()


def test_nnx_transforms_around_a_model_with_dropout():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), jnp.max)

    @nnx.jit
    @nnx.grad
    def compute_gradient(model, x, masks):
        return nnx.vmap(lambda m, x, mask: mask_inputs(m)(x, where=mask), in_axes=(None, 0, 0))(
            model, x, masks
        ).sum()

    reference = nnx.clone(model)
    grads = [nnx.grad(lambda m, i=i: m(X[i][MASKS[i]]))(nnx.clone(reference)) for i in range(3)]
    expected = jax.tree.map(lambda *parts: sum(parts), *grads)
    assert_close(compute_gradient(model, X[:3], MASKS[:3]), expected)
    assert model.layers[1].rngs.count[...] == 1


def test_under_batch_jit_the_batch_and_the_length_share_compilations(poison):
    def compute_loss(w, x, masks, extra):
        function = mask_inputs(lambda x, extra: normalize(x.max(0) @ w + extra.mean(0)).sum())
        losses = jax.vmap(lambda x, mask: function(x, extra, where=(mask, None)))(x, masks)
        return losses.mean()

    step, rng = batch_jit(jax.value_and_grad(compute_loss)), np.random.default_rng(0)
    for size, length in [(4, 9), (6, 14), (3, 12), (5, 16), (2, 10)]:
        samples = [np.sin(arange((n, 2)) + n) for n in (length, *rng.integers(1, length, size))]
        extra = np.cos(arange((length - 5, 2)))
        actual = step(W, *pad_sequences(samples, buckets=length), extra)
    expected = jax.value_and_grad(
        lambda w: sum(normalize(x.max(0) @ w + extra.mean(0)).sum() for x in samples) / 3
    )(W)
    assert_close(actual, expected, 1e-4)
    assert count_compilations(step) == 2, step.explain_compilations()


def test_under_batch_jit_the_length_is_padded_to_the_given_buckets(poison):
    @batch_jit(in_axes="t", buckets=(5, 20))
    def step(x, mask):
        return mask_inputs(lambda x: x - x.mean())(x, where=mask)

    for length in (3, 5, 6, 17, 20):
        x, mask = arange((length,)) ** 2, np.arange(length) != 1
        assert_close(step(x, mask), np.where(mask, x - x[mask].mean(), 0))
    assert count_compilations(step) == 2, step.explain_compilations()
    assert "tensor<32x" not in step.lower(x, mask).as_text()


def test_derivative_for_the_closure_of_a_custom_rule_raises():
    def scale(w, x):
        function = jax.custom_jvp(lambda x: x * w)
        function.defjvp(lambda primals, tangents: (primals[0] * w, tangents[0]))
        return function(x).sum()

    with pytest.raises(BatchError, match="closes over"):
        jax.grad(lambda w: mask_inputs(scale)(w, X[0], where=(None, MASKS[0])))(2.0)


def test_branches_on_two_long_axes_need_no_joint_table():
    def compare_lengths(x, y):
        return x.sum() if x.shape[0] > 5 or y.shape[0] > 7 else -y.sum()

    x, function = np.ones(20_000, np.float32), jax.jit(mask_inputs(compare_lengths))
    for x_count, y_count, expected in (9, 2, 9), (3, 8, 3), (3, 4, -4):
        where = tuple(np.arange(len(x)) < count for count in (x_count, y_count))
        assert function(x, x, where=where) == expected
    assert "20001x20001" not in function.lower(x, x, where=where).as_text()


def test_gradient_of_an_inverse_fft_that_is_empty_at_one_count():
    def compute_energy(x):
        return (jnp.fft.irfft(x) ** 2).sum()

    x, mask = arange((5,)), np.arange(5) < 3
    actual = jax.jit(jax.grad(partial(mask_inputs(compute_energy), where=mask)))(x)
    assert_close(actual, jnp.pad(jax.grad(compute_energy)(x[:3]), (0, 2)))


def test_export_with_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    types = (jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in (X, MASKS))
    exported = jax.export.export(jax.jit(apply_rows), platforms=("cpu", "cuda", "tpu"))(*types)
    assert "custom_call" not in exported.mlir_module().replace("custom_call @shape_assertion", "")
    assert_close(jax.export.deserialize(exported.serialize()).call(X, MASKS), apply_rows(X, MASKS))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_batch_needs_no_collective(axis_type):
    sharding = jax.NamedSharding(make_mesh(axis_type, data=4), jax.P("data"))
    args = jax.device_put((X[:4], MASKS[:4]), sharding)
    program = jax.jit(apply_rows).lower(*args).compile()
    assert_close(program(*args), apply_rows(X[:4], MASKS[:4]))
    assert not [
        name for name in ("all-", "collective-", "reduce-scatter") if name in program.as_text()
    ]


def test_debug_print_shows_the_valid_elements_once(capsys):
    def function(x):
        jax.debug.print("{} {n}", x, n=x.shape[0], ordered=True)
        return x.sum() if x.shape[0] > 1 else x.prod()

    for mask in MASKS[2:5]:
        jax.jit(mask_inputs(function))(np.arange(6), where=mask)
    jax.effects_barrier()
    assert capsys.readouterr().out == "[0 2 4 5] 4\n[3] 1\n[] 0\n"


def test_concrete_prefix_needs_no_gather():
    for mask, has_gather in zip(MASKS[:2], (False, True), strict=True):
        jaxpr = jax.make_jaxpr(partial(mask_inputs(center), where=mask))(X[0])
        assert ("gather" in str(jaxpr)) == has_gather


ERRORS = {
    r"needs the count in Python: x.shape\[0\] is used as a Python integer, at .*len\(x\).*Write": (
        lambda x: x / len(x),
        MASKS[0],
    ),
    r"`eigh` decomposes a dynamic axis, at .*eigvalsh.*Move": (
        lambda x: jnp.linalg.eigvalsh(x @ x.T),
        MASKS[0],
    ),
    r"x has shape \(6, 2\), which does not begin with that of its mask, \(5,\)": (
        center,
        MASKS[0, 1:],
    ),
    r"of shape \(6, 2\), has shape \(6,\) and dtype int.*mask.astype\(bool\)": (
        center,
        1 * MASKS[0],
    ),
    r"where has 2 entries, but there are 1 positional": (center, (MASKS[0], MASKS[0])),
    r"convert a list with np.array": (center, [True] * 6),
    r"selects from no array": (center, None),
    r"returns or writes \['float32 of rank 2'\].*but \['float32 of rank 1'\].*because .*squeeze": (
        lambda x: jnp.squeeze(x),
        MASKS[0],
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    function, where = ERRORS[message]
    with pytest.raises(BatchError, match=rf"^mask_inputs\(.*{message}"):
        mask_inputs(function)(X[0], where=where)


def test_errors_of_the_function_and_of_the_wrapper():
    with pytest.raises(TypeError, match="contracting dimensions"):
        mask_inputs(lambda x: x @ jnp.ones((3, 3)))(X[0], where=MASKS[0])
    with pytest.raises(InvalidShapeError, match="must be a function"):
        mask_inputs(3)
