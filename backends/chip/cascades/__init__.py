"""Compiles a cascade to straight-line code in which feature maps stay in the scratchpad from layer to layer.

`tiles` cuts each feature map into stripes of tiles that take a bank each. `convolutions` and `pointwise` make the tasks
that compute each tile, `ordering` puts those in order, and `allocation` gives the tiles banks and adds the transfers.
`scheduling` does all that for several heights of stripe, and `emission` encodes the best.
"""
