from expecttest import assert_expected_inline

from tandem.compiler.composites.scan import Scan
from tandem.compiler.composites.softmax import LogSoftmax, Softmax
from tandem.compiler.composites.variadic_reduce import VariadicReduce
from tandem.compiler.ir.composite import Decomposable
from tandem.compiler.ir.graph import verify
from tandem.compiler.ir.parser import parse_graph
from tandem.compiler.passes.decompose import decompose, decompose_for_sharding, decompose_unsupported
from tandem.compiler.target import Target

SEVERAL = """
    %x: float32[64, 100] = Input('x')
    %i: int64[64, 100] = Input('i')
    %rows = Softmax(axis=1) %x
    %columns = Softmax(axis=0) %rows
    %log = LogSoftmax(axis=1) %columns
    %sums = Scan(Fn.ADD, axis=1) %log
    %best = VariadicReduce(ArgExtreme(Fn.MAX, limit=100), axes=(1,)) %sums %i
    %y: int64[64] = Result(index=1) %best
    output 'y' %y"""


def composites(graph):
    verify(graph)
    return [node.op for node in graph.nodes if isinstance(node.op, Decomposable)]


def test_each_result_becomes_a_value_of_the_decomposition():
    graph = parse_graph("""
        %x: int32[3, 5] = Input('x')
        %i: int32[3, 5] = Input('i')
        %best = VariadicReduce(ArgExtreme(Fn.MAX, limit=5), axes=(1,)) %x %i  # 'head'
        %value: int32[3] = Result(index=0) %best
        %index: int32[3] = Result(index=1) %best
        output 'value' %value
        output 'index' %index""")
    assert_expected_inline(
        str(decompose(graph)),
        """\
%0: int32[3, 5] = Input('x')
%1: int32[3, 5] = Input('i')
%2: int32[3] = Reduce(Fn.MAX, axis=1) %0  # 'head'
%3: int32[3, 1] = Reshape((3, 1)) %2  # 'head'
%4: int32[3, 5] = Broadcast((3, 5)) %3  # 'head'
%5: bool[3, 5] = Elementwise(Fn.EQ) %0 %4  # 'head'
%6: int32[] = Constant(5)  # 'head'
%7: int32[3, 5] = Broadcast((3, 5)) %6  # 'head'
%8: int32[3, 5] = Elementwise(Fn.SELECT) %5 %1 %7  # 'head'
%9: int32[3] = Reduce(Fn.MIN, axis=1) %8  # 'head'
output 'value' %2
output 'index' %9""",
    )


def test_a_region_is_decomposed_too():
    graph = parse_graph("""
        region 0 () {
          %x: float32[2] = Input('x')
          %y = Scan(Fn.MUL, axis=0) %x
          output '0' %y
        }
        %x: float32[2] = Input('x')
        %call = Call((region[0],)) %x
        %y: float32[2] = Result(index=0) %call
        output 'y' %y""")
    assert_expected_inline(
        str(decompose(graph)),
        """\
region 0 () {
  %0: float32[2] = Input('x')
  %1: float32[1] = Slice(axis=0, start=0, step=1, length=1) %0
  %2: float32[1] = Slice(axis=0, start=0, step=1, length=1) %0
  %3: float32[1] = Slice(axis=0, start=1, step=1, length=1) %0
  %4: float32[1] = Elementwise(Fn.MUL) %2 %3
  %5: float32[2] = Concat(axis=0) %1 %4
  output '0' %5
}
%0: float32[2] = Input('x')
%1 = Call((region[0],)) %0
%2: float32[2] = Result(index=0) %1
output 'y' %2""",
    )


def test_a_target_keeps_only_what_it_lowers():
    graph = parse_graph(SEVERAL)
    assert [type(op) for op in composites(graph)] == [Softmax, Softmax, LogSoftmax, Scan, VariadicReduce]
    assert composites(decompose_unsupported(graph, Target("plain"))) == []
    assert composites(decompose_unsupported(graph, Target("with flash attention", max_head_dim=64))) == [Softmax(1)]


def test_sharding_sees_the_reductions_of_any_softmax_but_attentions():
    assert [type(op) for op in composites(decompose_for_sharding(parse_graph(SEVERAL)))] == [Scan]
    graph = parse_graph("""
        %q: float32[2, 5, 4] = Input('q')
        %k: float32[2, 4, 5] = Input('k')
        %w: float32[5, 3] = Input('w')
        %scores = MatMul() %q %k
        %weights = Softmax(axis=2) %scores
        %shared = Broadcast((2, 5, 3)) %w
        %logits = MatMul() %weights %shared
        %classes = Softmax(axis=2, safe=False) %logits
        output 'y' %classes""")
    assert composites(decompose_for_sharding(graph)) == [Softmax(2)]
