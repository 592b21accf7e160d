"""A whole program as one kernel.

Steps become straight `segments` of stages. `placement` gives each stage its share of the blocks, `order` puts barriers
between those that need them, and `memory` finds each buffer a home. The `scheduler` does so for each scope, and keeps
the narrowest that is quickest by `costs`. `source` writes the result.
"""
