"""Reads PTX text into one flat list of instructions, with every call expanded in place."""

import itertools
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

TYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in [("b", "u"), ("u", "u"), ("s", "i"), ("f", "f")]
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
} | {"pred": np.dtype(bool), "f16x2": np.dtype("u4")}

_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?[^;{]*(?P<end>[;{])"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)*?\.align\s+\d+\s+)?"
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^};]*))?"
)
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s]+")


class Address(NamedTuple):
    base: str
    offset: int


class Variable(NamedTuple):
    name: str
    space: str
    align: int
    size: int
    contents: bytes


class Instruction(NamedTuple):
    """An operand is a name, a literal, an `Address` or a list of names. A label is the op "label"."""

    op: str
    modifiers: tuple = ()
    operands: tuple = ()
    guard: str | None = None
    text: str = ""


@dataclass
class Program:
    parameters: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    registers: dict = field(default_factory=dict)  # name -> dtype
    code: list = field(default_factory=list)
    wgmma_registers: set = field(default_factory=set)  # the operands that a wgmma uses asynchronously


class _Function(NamedTuple):
    is_entry: bool
    results: list
    parameters: list
    statements: list


def parse_literal(text, dtype):
    """The constant `text` as an array of one element."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        size = (len(text) - 2) // 2
        bits = np.array([int(text[2:], 16)], f"u{size}")
        return bits.view(dtype) if size == dtype.itemsize else bits.view(f"f{size}").astype(dtype)
    if dtype.kind == "f":
        return np.array([float(text)], dtype)
    return np.array([int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)


def parse_module(ptx):
    functions, outside = _split_functions(re.sub(r"//.*", "", ptx))
    (entry,) = (function for function in functions.values() if function.is_entry)
    program = Program(entry.parameters, {variable.name: variable for variable in _parse_variables(outside)})
    _Inliner(program, functions).expand_function(entry, {})
    program.code.append(Instruction("exit"))
    return program


def _parse_variables(text):
    variables = []
    for match in _VARIABLE.finditer(text):
        dtype = TYPES[match["type"]]
        count = 1 if match["count"] is None else int(match["count"] or 0)
        values = match["values"].split(",") if match["values"] else []
        contents = b"".join(parse_literal(value.strip(), dtype).tobytes() for value in values)
        align = int(match["align"] or dtype.itemsize)
        variables.append(Variable(match["name"], match["space"], align, count * dtype.itemsize, contents))
    return variables


def _split_functions(text):
    """The functions that `text` defines, and the text between them."""
    functions, outside, position = {}, [], 0
    while head := _FUNCTION.search(text, position):
        outside.append(text[position : head.start()])
        position, statements, depth = head.end(), [], int(head["end"] == "{")
        while depth:
            match = _STATEMENT.match(text, position)
            position = match.end()
            depth += {"{": 1, "}": -1}.get(match[1], 0)
            statements.append(match[1])
        if statements:
            results, parameters = (_parse_variables(head[part] or "") for part in ("results", "parameters"))
            functions[head["name"]] = _Function(head["kind"] == "entry", results, parameters, statements[:-1])
    return functions, "\n".join([*outside, text[position:]])


class _Inliner:
    """Copies function bodies into a program, giving the names of each copy a suffix of their own."""

    def __init__(self, program, functions):
        self.program = program
        self.functions = functions
        self.serials = itertools.count()

    def expand_function(self, function, arguments):
        scope, frame, code = ChainMap(arguments), next(self.serials), self.program.code
        labels = self._declare_labels(function.statements)
        scope = scope.new_child(next(labels))
        for statement in function.statements:
            if statement == "{":
                scope = scope.new_child(next(labels))
            elif statement == "}":
                scope = scope.parents
            elif statement.endswith(":"):
                code.append(Instruction("label", operands=(scope[statement[:-1]],)))
            elif statement.startswith("."):
                self._declare_name(statement, scope)
            else:
                self._emit_instruction(_parse_instruction(" ".join(statement.split()), scope), frame)
        code.append(Instruction("label", operands=(f"return#{frame}",)))

    def _declare_labels(self, statements):
        """The labels of the body and then of each pair of braces, which a branch may name in advance."""
        scopes = [{}]
        open_scopes = scopes[:]
        for statement in statements:
            if statement == "{":
                scopes.append({})
                open_scopes.append(scopes[-1])
            elif statement == "}":
                open_scopes.pop()
            elif statement.endswith(":"):
                open_scopes[-1][statement[:-1]] = f"{statement[:-1]}#{next(self.serials)}"
        return iter(scopes)

    def _declare_name(self, statement, scope):
        serial = next(self.serials)
        if match := re.match(r"\.reg\s*\.(\w+)\s+(.*);", statement, re.S):
            for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2]):
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    scope[name] = f"{name}#{serial}"
                    self.program.registers[scope[name]] = TYPES[match[1]]
        elif variables := _parse_variables(statement):
            (variable,) = variables
            if variable.space in ("local", "param"):  # a call's parameters are private to the thread too
                scope[variable.name] = f"{variable.name}#{serial}"
                variable = variable._replace(name=scope[variable.name], space="local")
            self.program.variables[variable.name] = variable
        elif not statement.startswith(".pragma"):
            raise NotImplementedError(f"PTX directive: {statement}")

    def _emit_instruction(self, instruction, frame):
        if instruction.op == "call" and instruction.guard is None:
            (name,) = (operand for operand in instruction.operands if isinstance(operand, str))
            if name == "__assertfail":
                self.program.code.append(Instruction("trap", text=instruction.text))
                return
            if name not in self.functions:
                raise NotImplementedError(f"PTX call to the external function {name}")
            callee = self.functions[name]
            actual = [item for group in instruction.operands if isinstance(group, list) for item in group]
            formal = [variable.name for variable in callee.results + callee.parameters]
            self.expand_function(callee, dict(zip(formal, actual, strict=True)))
        elif instruction.op == "ret":
            self.program.code.append(instruction._replace(op="bra", operands=(f"return#{frame}",)))
        else:
            self.program.code.append(instruction)
            if instruction.op == "wgmma":
                self.program.wgmma_registers.update(*(x for x in instruction.operands if isinstance(x, list)))


def _parse_instruction(text, scope):
    def resolve_name(name):
        return "!" + resolve_name(name[1:]) if name[0] == "!" else scope.get(name, name)

    def parse_operand(word):
        if word[0] == "[":
            base, _, offset = word[1:-1].replace(" ", "").partition("+")
            return Address(resolve_name(base), int(offset or "0", 0))
        if word[0] in "{(" or "|" in word:
            return [resolve_name(name) for name in re.findall(r"[^{}(),|\s]+", word)]
        return resolve_name(word)

    guard, opcode, rest = _INSTRUCTION.match(text).groups()
    op, *modifiers = opcode.split(".")
    operands = tuple(parse_operand(word) for word in _OPERAND.findall(rest))
    return Instruction(op, tuple(modifiers), operands, guard and resolve_name(guard), text)
