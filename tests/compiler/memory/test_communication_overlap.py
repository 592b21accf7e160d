"""Where a device waits for its messages."""

from expecttest import assert_expected_inline

from tests.compiler.memory.test_buffer_assignment import without_kernels


def test_a_receive_is_awaited_only_at_its_first_reader_and_a_send_at_the_end():
    found = without_kernels("""
        %0: float32[8] = Input('x')
        %1 = Recv(link=0, type=float32[8])
        %2 = Send(link=1, steers=False) %0
        %3 = Elementwise(Fn.EXP) %0
        %4 = Result(0, type=float32[8]) %1
        %5 = Elementwise(Fn.SIN) %4
        output 'own' %3
        output 'received' %5
    """)
    assert_expected_inline(
        found["lowered"],
        """\
%4 = Recv()
Send(%0)
%3 = k0(%0)
%5 = k1(%4)""",
    )
    assert_expected_inline(
        found["scheduled"],
        """\
%4 = Recv()
Send(%0)
%3 = k0(%0)
Await(%4)
%5 = k1(%4)
Await(%0)""",
    )
