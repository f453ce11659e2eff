"""The shift family in torch: its definition, and what to check and time."""

from functools import partial

from kgen.kit import tensors as values
from kgen.kit.harness import Case, Compiled, Harness, Workload
from kgen.kit.refusals import argument_promises


class Reference:
    """It has the generated file's entry point. Given float64, it must stay in float64."""

    def run(self, x):
        wide = values.widen(x)
        y = wide - wide.amax(dim=-1, keepdim=True)
        return y.to(x.dtype)


class ShiftHarness(Harness):
    bench_sizes = (1, 64, 4096)

    def __init__(self, parameters):
        self.parameters = parameters

    def reference(self):
        return Reference()

    def peers(self):
        return {"torch": Reference(), "torch.compile": Compiled(Reference())}

    def sample(self, size):
        return self.case(f"{size} rows", (size,))

    def workload(self, size):
        row_bytes = self.parameters.width * self.parameters.dtype.itemsize
        return Workload(self.sample(size), bytes_moved=2 * size * row_bytes)

    def cases(self, limits):
        yield self.case("normal", (17,), everywhere=True)
        yield self.case("leading dimensions", (2, 3))
        yield self.case("empty", (0,))
        yield self.case("tiny values", (5,), values=values.normal(scale=1e-3))
        yield self.case("large negative values", (5,), values=values.normal(mean=-200.0))
        yield self.case("transposed", (5,), layout=values.transposed)
        yield self.case("misaligned", (5,), layout=values.misaligned)

    def promises(self):
        return argument_promises(partial(self.arguments, leading=(3,)), coerce=False)

    def arguments(self, tensors, leading, **options):
        shape = (*leading, self.parameters.width)
        return {"x": tensors.input("x", shape, self.parameters.dtype, **options)}

    def case(self, name, leading, everywhere=False, **options):
        def prepare(implementation, tensors):
            return partial(implementation.run, **self.arguments(tensors, leading, **options))

        return Case(name, prepare, everywhere=everywhere)
