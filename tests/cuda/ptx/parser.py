"""Reads the PTX of one kernel into a flat list of instructions, whose operands are all registers.

A number, a label or a variable's address becomes a register that starts with that value. Functions are inlined.
Parameters lie in each thread's local memory, with the kernel's own first.
"""

import re
from typing import NamedTuple

import numpy as np

# machine.h has them in the same order.
SPECIAL = ("%tid.x", "%ntid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z")
_UNSET = 2**64 - 1

_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\((.*?)\)\s*)?(\w+)\s*\(([^)]*)\)([^;{]*)\{")
_VARIABLE = re.compile(r"(?:\.align (\d+)\s+)?\.[a-z](\d+)\s+([\w$]+)(?:\[(\d*)\])?")
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|(?:@(!?)(\S+)\s+)?([\w.:]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\[([^\]+]+)(?:\+(.+?))?\]|([^\s,{}|]+)")


class Instruction(NamedTuple):
    opcode: str
    operands: list[int]
    # -1 if it has none.
    guard: int
    is_guard_negated: bool
    text: str


class Function(NamedTuple):
    # The declarations of its results, and then of its parameters.
    parameters: list[str]
    directives: str
    body: str


class Program:
    def __init__(self, ptx: str, entry: str) -> None:
        self._ptx = re.sub(r"//.*", "", ptx)
        self._functions = {
            found[3]: Function(
                [each for each in f"{found[2] or ''},{found[4]}".split(",") if each.strip()],
                found[5],
                _block(self._ptx, found.end()),
            )
            for found in _FUNCTION.finditer(self._ptx)
        }
        self.instructions: list[Instruction] = []
        self.registers = [0] * len(SPECIAL)
        # The tables that CUDA's mathematical functions read.
        self.constants: list[np.ndarray] = []
        self.local_bytes = 0
        self._common = {name: number for number, name in enumerate(SPECIAL)}
        self._predicates: set[int] = set()

        kernel, names = self._functions[entry], {}
        self.most_threads = int(re.search(r"\.maxntid (\d+)", kernel.directives)[1])
        self.parameters = [self._declare(each, names) for each in kernel.parameters]
        self._inline(kernel.body, names, None)

    def _inline(self, body: str, names: dict[str, int], end: int | None) -> None:
        """`end` is the label that a function returns to."""
        for found in _STATEMENT.finditer(body):
            label, negation, guard, opcode, rest = found.groups()
            if label:
                self.registers[self._register(label, names)] = len(self.instructions)
            elif opcode in (".local", ".param"):
                self._declare(rest, names)
            elif opcode == ".reg" and rest.startswith(".pred") and "<" not in rest:
                self._predicates.add(self._register(rest.split()[1], names))
            elif opcode.startswith("call"):
                assert not guard
                self._call(rest, names)
            elif opcode not in (".reg", ".pragma"):
                operands = self._operands(rest, names)
                if opcode == "ret" and end is not None:
                    opcode, operands = "bra", [end]
                condition = self._register(guard, names) if guard else -1
                text = " ".join(found[0].split()).lstrip("{} ")
                opcode = self._told_apart(opcode, rest, operands)
                self.instructions.append(Instruction(opcode, operands, condition, bool(negation), text))

    def _told_apart(self, opcode: str, rest: str, operands: list[int]) -> str:
        """With a suffix of our own where only the operands say which form it has."""
        if opcode.startswith("mov") and "{" in rest:
            return opcode + (".unpack" if rest.startswith("{") else ".pack")
        if opcode.startswith("cp.async.cg") and operands[-1] in self._predicates:
            return opcode + ".unless"
        return opcode

    def _call(self, rest: str, names: dict[str, int]) -> None:
        words = re.findall(r"\w+", rest)
        (function,) = (self._functions[word] for word in words if word in self._functions)
        arguments = [names[word] for word in words if word not in self._functions]
        own = [_VARIABLE.search(each)[3] for each in function.parameters]
        end = self._new(0)
        self._inline(function.body, dict(zip(own, arguments, strict=True)), end)
        self.registers[end] = len(self.instructions)

    def _declare(self, declaration: str, names: dict[str, int]) -> slice:
        """Gives a variable its place in local memory."""
        alignment, bits, name, count = _VARIABLE.search(declaration).groups()
        start = self.local_bytes + -self.local_bytes % int(alignment or int(bits) // 8)
        self.local_bytes, names[name] = start + int(bits) // 8 * int(count or 1), self._new(start)
        return slice(start, self.local_bytes)

    def _operands(self, text: str, names: dict[str, int]) -> list[int]:
        found = _OPERAND.findall(text)
        words = [word for base, offset, plain in found for word in ([plain] if plain else [base, offset or "0"])]
        return [self._register(word, names) for word in words]

    def _register(self, word: str, names: dict[str, int]) -> int:
        if word in names:
            return names[word]
        if word not in self._common:
            value = self._value(word)
            if value is None:
                return names.setdefault(word, self._new(_UNSET))
            self._common[word] = self._new(value)
        return self._common[word]

    def _value(self, word: str) -> int | None:
        """Of a number, or of the address of one of the module's variables."""
        if word[0] in "%$":
            assert word[0] == "$" or "." not in word, f"{word} is not interpreted"
            return None
        if word[:2] in ("0f", "0F", "0d", "0D"):
            return int(word[2:], 16)
        if word[0] in "-0123456789":
            return int(word.rstrip("U"), 0) % 2**64
        if re.search(rf"^\.extern \.shared .* {word}\[\];", self._ptx, re.M):
            return 0
        if table := re.search(rf"^\.global \.align \d+ \.b8 {word}\[(\d+)\] = \{{(.*)\}};", self._ptx, re.M):
            values = [int(each) for each in table[2].split(",")]
            self.constants.append(np.array(values + [0] * (int(table[1]) - len(values)), np.uint8))
            return self.constants[-1].ctypes.data
        assert not re.search(rf"^\s*\.(global|shared|const) .* {word}\b", self._ptx, re.M), f"{word} is not interpreted"
        return None

    def _new(self, value: int) -> int:
        self.registers.append(value)
        return len(self.registers) - 1


def _block(text: str, start: int) -> str:
    """From `start` to the brace that closes the one before it."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : brace.start()]
    raise AssertionError("a function has no end")
