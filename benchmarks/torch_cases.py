"""PyTorch's own samples of its operators through `torch.compile`, values and gradients, against eager PyTorch."""

import argparse
import logging
import random
import re
import warnings
from collections import defaultdict

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as trees

import tandem as td
from benchmarks.common import Results

UNDEFINED = re.compile(
    r"empty|rand|bernoulli|dropout|normal|uniform|multinomial|cauchy|exponential|geometric|rrelu|fractional_max|resize"
    r"|sparse|jiterator|as_strided.partial_views|masked.(log_)?softm"
)
"""Those whose results are random, undefined or not dense, or depend on memory outside their inputs."""
OPERATORS = {x.full_name: x for x in op_db if not UNDEFINED.search(x.full_name)}


def results_of(function, sample):
    """The outputs, and then the gradients of a weighted sum of them."""
    leaves, structure = trees.tree_flatten((sample.input, sample.args, sample.kwargs))
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in leaves]
    first, others, named = trees.tree_unflatten(leaves, structure)
    outputs = trees.tree_leaves(function(first, *others, **named))
    sources, ends = ([x for x in side if getattr(x, "requires_grad", False)] for side in (leaves, outputs))
    weights = [torch.arange(x.numel()).cos().reshape(x.shape).to(x.dtype) for x in ends]
    return [*outputs, *(torch.autograd.grad(ends, sources, weights, materialize_grads=True) if ends else ())]


def outcome(operator, sample, device, dynamic=False):
    """passed, refused or wrong, and why; or skipped, if PyTorch cannot run or trace it with any backend."""

    def through(backend, **settings):
        torch.compiler.reset()
        function = torch.compile(lambda *x, **y: operator.op(*x, **y), backend=backend, dynamic=dynamic, **settings)
        return results_of(function, sample)

    def check(actual):
        loose = 5e-2 if sample_type in (torch.bfloat16, torch.float16) else 2e-4
        torch.testing.assert_close(actual, expected, rtol=loose, atol=loose, equal_nan=True)

    sample_type = getattr(sample.input, "dtype", None)
    try:
        expected = results_of(operator.op, sample)
    except (RuntimeError, TypeError):
        return "skipped", ""
    try:
        check(through("tandem", fullgraph=True, options={"device": device}))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if isinstance(cause, td.TandemError):
            return "refused", str(cause)
        try:
            check(through("aot_eager_decomp_partition", fullgraph=True))
        except Exception:
            return "skipped", ""
        return "wrong", f"{type(cause).__name__}: {cause}"
    return "passed", ""


def samples(operator, dtype, count):
    torch.manual_seed(0)
    if dtype not in operator.supported_dtypes("cpu"):
        return []
    differentiable = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
    found = list(operator.sample_inputs("cpu", dtype, requires_grad=differentiable))
    return random.Random(0).sample(found, min(count, len(found)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the operators' names")
    parser.add_argument("--device", default="numpy")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--dynamic", action="store_true")
    given, names = parser.parse_args(), defaultdict(list)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in filter(re.compile(given.pattern).search, OPERATORS):
        chosen = samples(OPERATORS[name], getattr(torch, given.dtype), given.samples)
        found = dict(outcome(OPERATORS[name], sample, given.device, given.dynamic) for sample in chosen)
        kind = next((kind for kind in ("wrong", "refused", "passed") if kind in found), "skipped")
        names[kind].append(name)
        if found.get(kind):
            print(f"{kind:<8}{name}: {' '.join(found[kind].split())[:230]}", flush=True)
    results = Results(f"PyTorch {torch.__version__}, {given.dtype} on {given.device}")
    print(", ".join(f"{len(names[kind])} operators {kind}" for kind in ("passed", "refused", "skipped")))
    results.add("wrong", len(names["wrong"]), "d", at_most=0)
    results.exit()


if __name__ == "__main__":
    main()
