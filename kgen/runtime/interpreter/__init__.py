"""Mends Triton's interpreter, so that what it computes is what a GPU would.

As shipped, it does bfloat16 arithmetic on the raw bits, truncates where it should round, cannot
run some instructions, and lets a kernel read and write any address. These patches wrap private
names, so tests/test_interpreter.py holds each of them against torch.
"""

from kgen.runtime.interpreter import bounds, corrections, memory, operators, replay, shortcuts


def mend(check_bounds: bool = True) -> None:
    """`check_bounds` also refuses any address outside a kernel's arguments, in every kernel."""
    corrections.install()
    shortcuts.install()
    operators.install()
    replay.install()
    memory.install()
    if check_bounds:
        bounds.install()
