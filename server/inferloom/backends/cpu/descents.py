"""The kernel that descends trees. Each step waits for several loads, so eight descents go abreast, with no branch but
the one that ends them all.

for each block of rows                  a unit is eight rows
    for each tree                       which then stays in the cache
        for each eight rows
    for each row that is left over
        for each eight trees
"""

import functools
from collections.abc import Sequence

from inferloom.backends.cpu.abi import Generator, Kernel
from inferloom.backends.cpu.builder import Value
from inferloom.backends.cpu.elements import Place
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.launches import Descent, Launch
from inferloom.backends.lowering.terms import load
from inferloom.graph import sizes

_ABREAST, _BLOCK = 8, 256
# What one step down costs, as multiply-adds.
_STEP_WORK = 100


def descent_kernel(launch: Launch, core: Descent, target: Target) -> Kernel:
    generator = Generator(target)
    code, (trees, rows) = generator.code, launch.target.shape

    def descend(start: Place, positions: Sequence[tuple[Value, Value]]) -> None:
        places = [start.at({0: tree, 1: row}) for tree, row in positions]
        nodes = [code.variable(place.value(core.root)) for place in places]
        with code.loop() as loop:
            for place, node in zip(places, nodes, strict=True):
                node.value = place.at({}, {core.result: node.value}).value(core.child)
            loop.leave_unless(functools.reduce(Value.__and__, (node.value for node in nodes)) >= 0)
        for place, node in zip(places, nodes, strict=True):
            place.at({}, {core.result: node.value}).store(load(launch.target), launch.term)

    for request, first, stop in generator.spans(*generator.share(generator.units)):
        start, count = Place(code, request, 1), request.size(trees)
        end = code.minimum(stop * _ABREAST, request.size(rows))
        whole = end - end % _ABREAST
        for block in code.range(first * _ABREAST, whole, _BLOCK):
            for tree in code.range(0, count):
                for row in code.range(block, code.minimum(block + _BLOCK, whole), _ABREAST):
                    descend(start, [(tree, row + each) for each in range(_ABREAST)])
        for row in code.range(whole, end):
            for tree in code.range(0, count, _ABREAST):
                descend(start, [(code.minimum(tree + each, count - 1), row) for each in range(_ABREAST)])
    return generator.finish(launch.name, sizes.ceiling_divide(rows, _ABREAST), trees * rows * core.depth * _STEP_WORK)
