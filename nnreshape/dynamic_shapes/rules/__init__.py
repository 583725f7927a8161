"""How each primitive runs on padded arrays. One that is not listed is compiled for exact sizes."""

from nnreshape.dynamic_shapes.rules import (
    attention,
    callbacks,
    control_flow,
    convolution,
    elementwise,
    fft,
    indexing,
    linalg,
    random,
    reduction,
    shape,
)

RULES = (
    attention.RULES
    | callbacks.RULES
    | control_flow.RULES
    | convolution.RULES
    | elementwise.RULES
    | fft.RULES
    | indexing.RULES
    | linalg.RULES
    | random.RULES
    | reduction.RULES
    | shape.RULES
)
