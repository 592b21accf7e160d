"""The intermediate representations: symbolic sizes, the graph and its operators, kernels, and program steps."""
