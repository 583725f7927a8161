"""Shape operations for JAX: checked while tracing, and planned to move as little as possible.

The Flax layers are in `nnreshape.layers`.
"""

import pkgutil

from nnreshape.backend.primitive import portable
from nnreshape.dynamic_shapes.batch_jit import batch_jit
from nnreshape.dynamic_shapes.masking.mask_inputs import mask_inputs
from nnreshape.errors import (
    AmbiguousShapeError,
    AxisError,
    BatchError,
    CopyRequiredError,
    IndivisibleError,
    InvalidShapeError,
    MultipleInferredError,
    NotInvertibleError,
    RecompileWarning,
    ReshapeError,
    ShardingError,
    SizeMismatchError,
    TracedShapeError,
)
from nnreshape.functions.named_axes import einsum, parse_shape
from nnreshape.functions.packing import pack, unpack
from nnreshape.functions.patterns import rearrange, reduce, repeat
from nnreshape.functions.reshape import reshape
from nnreshape.functions.tiling import map_tiles
from nnreshape.layout import StridedLayout
from nnreshape.padding import pad_batch
from nnreshape.sequences import pad_sequences
from nnreshape.shapes.dialects import evaluate_shape
from nnreshape.views import View, view

# Python started in a checkout finds this directory first, and `layers` only in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = "0.3.0"

__all__ = [
    "AmbiguousShapeError",
    "AxisError",
    "BatchError",
    "CopyRequiredError",
    "IndivisibleError",
    "InvalidShapeError",
    "MultipleInferredError",
    "NotInvertibleError",
    "RecompileWarning",
    "ReshapeError",
    "ShardingError",
    "SizeMismatchError",
    "StridedLayout",
    "TracedShapeError",
    "View",
    "batch_jit",
    "einsum",
    "evaluate_shape",
    "map_tiles",
    "mask_inputs",
    "pack",
    "pad_batch",
    "pad_sequences",
    "parse_shape",
    "portable",
    "rearrange",
    "reduce",
    "repeat",
    "reshape",
    "unpack",
    "view",
]
