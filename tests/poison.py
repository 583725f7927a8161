"""Makes `batch_jit` fail visibly if padding reaches a result."""

import jax.numpy as jnp
import numpy as np

from nnreshape.dynamic_shapes.interpreter import Interpreter
from nnreshape.dynamic_shapes.masking.differentiable import DifferentiableInterpreter


def poison_padding(set_attribute):
    """Writes NaN and extreme values into the padding of every input and intermediate result."""
    conform_to_type, eval_jaxpr = Interpreter.conform_to_type, Interpreter.eval_jaxpr

    def conform_and_poison(self, x, var):
        x, dtype = conform_to_type(self, x, var), getattr(var.aval, "dtype", object)
        if jnp.issubdtype(dtype, jnp.inexact):
            values = [np.nan, np.inf, -np.inf]
        elif jnp.issubdtype(dtype, jnp.integer):
            values = [jnp.iinfo(dtype).max, 1, jnp.iinfo(dtype).min]
        elif jnp.issubdtype(dtype, jnp.bool_):
            values = [True, True, False]
        else:
            return x
        poison = np.resize(np.array(values, dtype), jnp.shape(x))
        x = self.sizes.fill_padding(x, self.get_shape(var), range(poison.ndim), poison)
        return conform_to_type(self, x, var)

    def eval_without_zero_padding(self, jaxpr, *args, zero_padded=False):
        return eval_jaxpr(self, jaxpr, *args)

    set_attribute(Interpreter, "conform_to_type", conform_and_poison)
    set_attribute(Interpreter, "eval_jaxpr", eval_without_zero_padding)


def poison_cotangents(set_attribute):
    """For `mask_inputs`: NaN in the padding of every intermediate value and of its cotangent."""
    dispatch_eqn = DifferentiableInterpreter.dispatch_eqn

    def poison(interpreter, x, var):
        shape = interpreter.get_shape(var)
        mask = interpreter.sizes.compute_mask(jnp.shape(x), shape, range(len(shape)))
        if mask is None or not jnp.issubdtype(var.aval.dtype, jnp.floating):
            return x
        return interpreter.conform_to_type(x * jnp.where(mask, 1, np.nan).astype(x.dtype), var)

    def dispatch_and_poison(self, eqn, args):
        results = dispatch_eqn(self, eqn, args)
        return [poison(self, x, var) for x, var in zip(results, eqn.outvars, strict=True)]

    set_attribute(DifferentiableInterpreter, "dispatch_eqn", dispatch_and_poison)
