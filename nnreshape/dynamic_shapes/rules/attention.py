"""cuDNN's fused attention. It takes the length of each row, so it skips the padding itself."""

from typing import Any

import jax
import jax.numpy as jnp

from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    UnsupportedPrimitiveError,
    require_static,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic

# The indices of operands. Only the backward primitive has `LOG_SUM_EXP`.
QUERY, KEY, QUERY_LENGTHS, KEY_LENGTHS, PACKING_OPERANDS, LOG_SUM_EXP = 0, 1, 4, 5, slice(6, 10), 10
_PADDING_MASKS = frozendict(NO_MASK="PADDING", CAUSAL="PADDING_CAUSAL")


def _eval_attention(context: RuleContext, *args: jax.Array) -> Any:
    sizes, params, shapes = context.sizes, context.params, context.in_shapes
    mask_type = params["mask_type"]
    is_packed = any(x.size for x in args[PACKING_OPERANDS])
    if is_packed or params["dropout_rate"] or params.get("score_mod") or mask_type.name == "ALIBI":
        raise UnsupportedPrimitiveError("has dropout, ALiBi, a score_mod, or packed or paged rows")
    time_axis, head_axis = (1, 2) if params["layout"] == 0 else (2, 1)
    require_static((shape[i] for shape in shapes[:3] for i in (head_axis, 3)), "has heads along")
    # The kernel multiplies whole tiles, so a NaN in the padding could reach a valid element.
    operands = [
        sizes.fill_padding(x, shape, range(x.ndim), 1e30 if index == LOG_SUM_EXP else 0)
        for index, (x, shape) in enumerate(zip(args, shapes, strict=True))
    ]
    lengths = {QUERY_LENGTHS: shapes[QUERY][time_axis], KEY_LENGTHS: shapes[KEY][time_axis]}
    for index, length in lengths.items():  # a padding row has a length too, since 0 may be invalid
        whole = jnp.full(args[QUERY].shape[:1], sizes.get_logical_size(length), "int32")
        if args[index].size:
            operands[index] = sizes.fill_padding(args[index], shapes[index], [0], whole)
        elif any(map(is_dynamic, lengths.values())):
            operands[index] = whole
    if any(map(is_dynamic, lengths.values())):
        mask_type = type(mask_type)[_PADDING_MASKS.get(mask_type.name, mask_type.name)]
    return context.bind(*operands, mask_type=mask_type)


RULES: dict[str, Rule] = {
    f"dot_product_attention_{direction}_wrapper": _eval_attention for direction in ("fwd", "bwd")
}
