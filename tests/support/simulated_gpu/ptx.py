"""Assembles the PTX that Triton emits into instructions for machine/. An opcode that it does not know is an error."""

import ctypes
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .native import library

LANES = 32
# As in machine/warp.h.
INSTRUCTION = np.dtype(
    [
        *(("handler", "u8"), ("flow", "u4"), ("line", "u4"), ("guard", "u4"), ("inverted", "u4")),
        *(("offset", "i8"), ("count", "u4"), ("is_wide", "u4"), ("operands", "u4", 6)),
    ]
)
PLAIN, BRANCH, RETURN, WHOLE_WARP, BARRIER = range(5)

_UNSET = 0x7F7F7F7F
# In the order of machine/machine.cpp. The last takes the results that nobody wants.
_FIRST_REGISTERS = ("always", "%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "_")
_FLOWS = {"bra": BRANCH, "ret": RETURN, "bar.sync": BARRIER, "barrier.sync": BARRIER}
# These say how to cache a value or when others see it. Here every store is seen at once.
_HINT = re.compile(r"\.(uni|nc|ca|cg|cs|gpu|sys|relaxed|acq_rel|aligned|L[12]::\w+)\b|::(cta|entry|func)\b")
_STATEMENT = re.compile(r"\s*([{}]|[$\w]+:(?!:)|[^;]*;)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


class UnknownOpcode(NotImplementedError):
    pass


class Statement(NamedTuple):
    line: int
    guard: str
    opcode: str
    operands: list[str]


class Parameter(NamedTuple):
    register: int
    size: int
    is_stored_through: bool


def machine():
    return library("machine.cpp", "libmachine.so")


def _handler(opcode):
    find = machine().handler_of
    find.restype = ctypes.c_void_p
    return find(opcode.encode())


def _spelled(opcode):
    """One spelling for all those that do the same."""
    opcode = re.sub(r"\.b(8|16|32|64)\b", r".u\1", _HINT.sub("", opcode))
    if opcode.startswith("cvta"):  # Every space's addresses are the host's own.
        return "mov.u64"
    if opcode.startswith(("mov.", "selp.", "st.", "atom.global.add.s", "atom.shared.add.s")):
        return re.sub(r"\.[sf](8|16|32|64)$", r".u\1", opcode)
    return re.sub(r"\.(f32|f64|s64)$", lambda kind: f".u{kind[1][1:]}", opcode) if opcode.startswith("ld.") else opcode


def _members(operand):
    return [name.strip() for name in operand.strip("{}[] \t\n").split(",")]


def _parse(text, start):
    """The statements of the body that opens at `start`, the places of its labels, and its registers' types."""
    statements, labels, types, scopes = [], {}, {"%is_target": "pred"}, []
    tables = dict(re.findall(r"([$\w]+):\s*\.branchtargets([^;]*);", text))
    line = text.count("\n", 0, start) + 1
    for found in _STATEMENT.finditer(text, start):
        statement, line = found[1], line + found[0].count("\n")
        if statement == "{":
            scopes.append(dict(scopes[-1]) if scopes else {})
        elif statement == "}":
            scopes.pop()
            if not scopes:
                return statements, labels, types
        elif statement.endswith(":"):
            labels[statement[:-1]] = len(statements)
        elif declared := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*);", statement, re.S):
            for name in _members(declared[2]):
                if len(scopes) > 1:  # Inline assembly uses the same names again and again.
                    scopes[-1][name] = name = f"%inner{len(types)}_"
                types[name.partition("<")[0]] = declared[1]
        elif jump := re.fullmatch(r"brx\.idx(?:\.uni)?\s+(\S+),\s*(\S+);", statement):
            for number, label in enumerate(_members(tables[jump[2]])):
                statements.append(Statement(line, "", "setp.eq.u32", ["%is_target", jump[1], str(number)]))
                statements.append(Statement(line, "%is_target", "bra", [label]))
            statements.append(Statement(line, "", "trap", []))
        elif not statement.startswith("."):
            if scopes[-1]:
                statement = re.sub(r"(?<![.\w])%?\w+", lambda name: scopes[-1].get(name[0], name[0]), statement)
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([^\s;]+)(.*);", statement, re.S).groups("")
            if opcode.startswith("red."):  # An atomic whose result nobody wants.
                opcode, rest = f"atom{opcode[3:]}", f"_, {rest}"
            statements.append(
                Statement(line, guard, _spelled(opcode), [part.strip() for part in _OPERAND.findall(rest)])
            )
    raise ValueError("the kernel's body does not end")


def _stored_through(statements):
    """Every name that the address of a store to global memory may be computed from."""
    inputs, addresses = defaultdict(set), []
    for _, _, opcode, operands in statements:
        names = [re.findall(r"[%\w]+", operand) for operand in operands]
        if opcode.startswith(("st.global", "atom.global")):
            addresses += names[opcode.startswith("atom")]
        elif opcode.startswith("st.shared"):
            inputs["shared memory"].update(names[1])
        elif names and not opcode.startswith(("ld.global", "ld.volatile", "setp")):
            read = (
                {"shared memory"} if opcode.startswith("ld.shared") else {name for some in names[1:] for name in some}
            )
            for result in names[0]:
                inputs[result] |= read
    found = set()
    while addresses:
        found.add(name := addresses.pop())
        addresses += inputs.pop(name, ())
    return found


class Assembled:
    """A kernel's instructions, the registers that each warp starts with, its parameters and its constant tables."""

    def __init__(self, ptx):
        text = re.sub(r"//.*|^[ \t]*\.(loc|pragma)\b.*", "", ptx, flags=re.M)
        entry = re.search(r"\.entry\s+\w+\s*\(([^)]*)\)[^{]*", text)
        statements, self._labels, self._types = _parse(text, entry.end())
        self.tables = {
            name: np.array([*map(int, _members(values)), *[0] * int(size)][: int(size)], np.uint8)
            for name, size, values in re.findall(r"^\.global\b.*\.b8 ([$\w]+)\[(\d+)\] = (\{.*\});", text, re.M)
        }
        self._symbols = {"global_smem": 0, "__local_depot0": 0}
        self._symbols |= {name: table.ctypes.data for name, table in self.tables.items()}
        self._words, self._registers = [], {}
        for name in _FIRST_REGISTERS:
            self._add(name, 0xFFFFFFFF)
        stored = _stored_through(statements)
        self.parameters = [
            Parameter(self._add(name, _UNSET, _UNSET), int(bits) // 8, name in stored)
            for bits, name in re.findall(r"\.param\s+\.[a-z](\d+)[^,]*?(\w+_param_\d+)", entry[1])
        ]
        self.sizes = [self._add(name, _UNSET) for name in ("%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x")]
        self.code = np.array([self._instruction(*statement) for statement in statements], INSTRUCTION)
        self.file = np.repeat(np.array(self._words, np.uint32), LANES)
        stores = re.findall(r"st\.global(?:\.v(\d))?\.u(\d+)", " ".join(statement.opcode for statement in statements))
        self.smallest_store = min((int(count or 1) * int(bits) // 8 for count, bits in stores), default=1)

    def _add(self, name, *words):
        self._registers[name] = LANES * len(self._words)
        self._words += words
        return self._registers[name]

    def _is_wide(self, name):
        return (self._types.get(name) or self._types.get(name.rstrip("0123456789"), "")).endswith("64")

    def _register(self, name):
        """Constants get one too, so that an instruction has only one kind of operand."""
        if name in self._registers:
            return self._registers[name]
        if name in self._types or name.rstrip("0123456789") in self._types:
            return self._add(name, *[_UNSET] * (1 + self._is_wide(name)))
        if name in self._symbols:
            value = self._symbols[name]
        elif re.fullmatch(r"0[fd][0-9A-F]+", name):
            value = int(name[2:], 16)
        elif re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", name):
            value = int(name.rstrip("U"), 0)
        else:
            raise UnknownOpcode(f"the simulated GPU does not know the operand {name}")
        return self._add(name, value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF)

    def _instruction(self, line, guard, opcode, operands):
        kind, last = opcode.partition(".")[0], opcode.rpartition(".")[2]
        flow, offset, count, is_wide = _FLOWS.get(opcode, PLAIN), 0, 0, False
        if flow != PLAIN:
            offset, operands = self._labels[operands[0]] if flow == BRANCH else 0, []
        elif opcode.startswith("ld.param") and _members(operands[1])[0] in self._registers:
            opcode = f"cvt.u{64 if self._is_wide(operands[0]) else 32}.{last}"  # Each has a register of its own.
        elif kind == "call" or ".param" in opcode:  # Only the sine of a huge angle needs these.
            opcode, operands = "trap", []
        elif kind in ("ld", "st", "atom"):
            base, _, distance = _members(operands.pop(kind != "st"))[0].partition("+")
            offset, operands = int(distance or 0), [base.strip(), *_members(operands[0]), *operands[1:]]
            is_wide = self._is_wide(operands[1])
        elif kind == "mov" and "," in operands[0] + operands[1]:
            whole, parts = operands if "," in operands[1] else operands[::-1]
            opcode = f"{'pack' if whole is operands[0] else 'unpack'}.{last}"
            count, operands = len(_members(parts)), [whole, *_members(parts)]
        elif opcode == "mov.pred" and operands[1] == "1":
            operands[1] = "-1"
        elif ".sync" in opcode:
            flow, offset = WHOLE_WARP, self._register(operands[-1])
            if kind == "shfl" and operands[3] not in (("0",) if ".up" in opcode else ("31", "0x1f")):
                raise UnknownOpcode(f"the simulated GPU has {opcode} only for a whole warp (PTX line {line})")
        elif kind == "cvt" and self._is_wide(operands[0]) and not opcode.split(".")[-2].endswith("64"):
            raise UnknownOpcode(f"the simulated GPU does not know {opcode} into a wider register (PTX line {line})")
        handler = _handler(opcode) if flow in (PLAIN, WHOLE_WARP) else 0
        if handler is None:
            raise UnknownOpcode(f"the simulated GPU does not know {opcode} (PTX line {line}); add it to machine/")
        registers = [self._register(*_members(operand)) for operand in operands]
        guarded = self._register(guard.lstrip("!") or "always"), 0xFFFFFFFF * guard.startswith("!")
        return handler, flow, line, *guarded, offset, count, is_wide, registers + [0] * (6 - len(registers))
