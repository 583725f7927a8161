"""`mask_inputs`: the interpreter with traced sizes."""
