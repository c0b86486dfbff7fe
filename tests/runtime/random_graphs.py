"""Seeded graphs in which layouts, views, broadcasting and fusion meet in ways that nobody listed."""

import numpy as np

from tests.runtime.harness import build, random_feeds

INPUTS = {"x": "float[n,6,h,10]"}
SIZES = [{"n": 1, "h": 5}, {"n": 3, "h": 17}, {"n": 2, "h": 1}]


class _Graph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.lines, self.weights, self.shapes = [], {}, {"x": ["n", 6, "h", 10]}

    def pick(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value)
        return name

    def weight(self, *shape, fan_in=1):
        return self.constant((self.random.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32))

    def add(self, text, shape):
        self.shapes[name := f"t{len(self.lines)}"] = list(shape)
        self.lines.append(f"{name} = {text}")

    def grow(self):
        x = self.pick(list(self.shapes)[-3:])
        shape = self.shapes[x]
        axis = int(self.random.integers(len(shape)))
        size = shape[axis]

        def resized(new):
            return [*shape[:axis], new, *shape[axis + 1 :]]

        kind = self.pick(
            [
                "unary",
                "binary",
                "binary",
                "scale",
                "transpose",
                "slice",
                "concat",
                "merge",
                "reduce",
                "normalise",
                "product",
                "window",
            ]
        )
        if kind == "unary":
            self.add(f"{self.pick(['Relu', 'Tanh', 'Sigmoid', 'Gelu', 'Neg', 'HardSwish'])}({x})", shape)
        elif kind == "binary":
            fitting = [
                name
                for name, other in self.shapes.items()
                if len(other) <= len(shape) and all(a in (1, b) for a, b in zip(other[::-1], shape[::-1], strict=False))
            ]
            self.add(f"{self.pick(['Add', 'Mul', 'Max'])}({x}, {self.pick(fitting)})", shape)
        elif kind == "scale" and isinstance(size, int):
            self.add(f"{self.pick(['Add', 'Mul'])}({self.weight(size, *[1] * (len(shape) - axis - 1))}, {x})", shape)
        elif kind == "transpose":
            order = self.random.permutation(len(shape)).tolist()
            self.add(f"Transpose<perm={order}>({x})", [shape[each] for each in order])
        elif kind == "slice" and isinstance(size, int) and size > 2:
            start, stop, step = self.pick([(1, size, 1), (0, size, 2), (size - 1, 0, -1)])
            arguments = ", ".join(self.constant([each]) for each in (start, stop, axis, step))
            self.add(f"Slice({x}, {arguments})", resized(len(range(start, stop, step))))
        elif kind == "concat" and isinstance(size, int) and size < 30:
            other = self.pick(name for name, each in self.shapes.items() if each == shape)
            self.add(f"Concat<axis={axis}>({x}, {other})", resized(2 * size))
        elif kind == "merge" and len(shape) > 2:
            a, b = shape[-2:]
            merged = a * b if isinstance(a, int) and isinstance(b, int) else f"{a}*{b}"
            self.add(f"Reshape({x}, {self.constant([0] * (len(shape) - 2) + [-1])})", [*shape[:-2], merged])
        elif kind == "reduce":
            self.add(f"{self.pick(['ReduceMean', 'ReduceMax'])}({x}, {self.constant([axis])})", resized(1))
        elif kind == "normalise":
            self.add(f"Softmax<axis={axis}>({x})", shape)
        elif kind == "product" and isinstance(depth := shape[-1], int):
            columns = self.pick([3, 16, 37])
            self.add(f"MatMul({x}, {self.weight(depth, columns, fan_in=depth)})", [*shape[:-1], columns])
        elif kind == "window" and len(shape) > 2 and isinstance(channels := shape[1], int):
            spatial, filters = len(shape) - 2, self.pick([channels, 20])
            pads = f"pads={[1] * 2 * spatial}"
            weights = self.weight(filters, channels, *[3] * spatial, fan_in=channels * 3**spatial)
            self.add(f"Conv<{pads}>({x}, {weights})", [shape[0], filters, *shape[2:]])
            pool = self.pick(["MaxPool", "AveragePool"])
            self.add(f"{pool}<{pads}, kernel_shape={[3] * spatial}>({x})", shape)


def random_graph(seed, layers=14):
    """A model, and requests for it."""
    graph = _Graph(seed)
    while len(graph.lines) < layers:
        graph.grow()
    return build("; ".join(graph.lines), INPUTS, graph.weights), [random_feeds(INPUTS, sizes) for sizes in SIZES]
