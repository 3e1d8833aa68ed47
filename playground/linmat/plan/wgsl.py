"""Reads the interface of a user's WGSL shader: its arrays, its uniform values and its workgroup memory.

WebGPU checks a binding's size only when work is submitted, and drops the work if it is wrong. So only declarations
whose size is known here are accepted. All else is left to the device's compiler.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from .wgsl_errors import ShaderError, Source, read_report

SCALARS = ("f32", "i32", "u32")

_SUFFIXES = {"f": "f32", "i": "i32", "u": "u32", "h": "f16"}
_MAX_NESTING = 8
_WORKGROUP = re.compile(r"\bvar\s*<\s*workgroup[\s,]*>\s*\w+\s*:([^;{}]*);")
_COMMENT_MARK = re.compile(r"//|/\*|\*/|\n")
# Attributes hold no semicolon or brace, so those of a declaration cannot begin before one.
_RESOURCE = re.compile(
    r"(?P<attributes>(?:@[^;{}]*?)?)\b(?P<var>var)\s*<\s*(?P<space>storage|uniform)[\s,]*(?P<access>\w*)[\s,]*>"
    r"\s*(?P<name>\w+)\s*:\s*(?P<type>[^;{}@]*?)\s*(?P<end>;|(?=[{}@]|\bvar\b|\bfn\b|\Z))"
)
_ELEMENT = re.compile(
    r"array<(?:(?P<scalar>[fiu]32|f16)|atomic<(?P<atomic>[iu]32)>"
    r"|vec(?P<lanes>[24])(?:<(?P<long>[fiu]32|f16)>|(?P<short>[fiuh]))),?>"
)


class Binding(NamedTuple):
    name: str
    scalar: str
    lanes: int
    written: bool

    @property
    def unit(self) -> int:
        """The bytes that an array must be a multiple of: whole elements, and whole 32-bit words."""
        return max(self.lanes * (2 if self.scalar == "f16" else 4), 4)


@dataclass(frozen=True)
class Shader:
    source: Source
    renumbered: str
    """The text with its bindings numbered as the drivers need them. Lines and columns have not moved."""
    arrays: tuple[Binding, ...]
    params: dict[str, str]
    """The type of each uniform value, in the order of memory."""

    def code(self, workgroup_bytes: int) -> str:
        """wgpu does not check workgroup memory against the limit, so an assertion makes the compiler add it up."""
        bare = _without_comments(self.source.text)
        sizes = [_size(bare, found[1]) for found in _WORKGROUP.finditer(bare)]
        return self.renumbered + (f"\nconst_assert {workgroup_bytes}.0 >= {' + '.join(sizes)};" if sizes else "")

    def error(self, report: str, workgroup_bytes: int) -> ShaderError:
        """The compiler's `report` about `code`, with the user's line in place of the compiler's excerpt."""
        reason, place = read_report(report, self.source.text)
        bare = _without_comments(self.source.text)
        if place is None and re.search(r"workgroup.?(size|invocations)", reason, re.IGNORECASE):
            attribute = re.search(r"@\s*workgroup_size", bare)
            place = attribute and self.source.position(attribute.start())
        elif place and place[0] > bare.count("\n") + 1 and re.search(r"assert\w*`? fail", reason):
            reason = f"the var<workgroup> variables need more than this device's {workgroup_bytes:,} bytes."
            place = self.source.position(next(_WORKGROUP.finditer(bare)).start())
        return self.source.error(reason, place)


def _size(bare: str, kind: str, depth: int = 0) -> str:
    """A WGSL expression for a type's bytes, not counting padding in structs. Unknown types are the compiler's."""
    kind = kind.strip()
    if depth > _MAX_NESTING:
        return "0.0"
    if array := re.fullmatch(r"array\s*<(.*)>", kind, re.DOTALL):
        element, *rest = _split(array[1])
        length = rest[0] if rest else "0"
        # An assertion cannot name an override, and here each one keeps its default.
        for name, default in re.findall(r"\boverride\s+(\w+)[^=;]*=([^;]*);", bare)[::-1]:
            length = f"({default})".join(re.split(rf"\b{name}\b", length))
        return f"{_size(bare, element, depth + 1)} * f32({' '.join(length.split())})"
    if shape := re.fullmatch(r"(?:vec|mat([234])x)([234])(?:[fiuh]|\s*<.*>)", kind):
        lane = 2 if "f16" in kind or kind.endswith("h") else 4
        return f"{int(shape[1] or 1) * (2 if shape[2] == '2' else 4) * lane}.0"
    if alias := re.search(rf"\balias\s+{re.escape(kind)}\s*=([^;]*);", bare):
        return _size(bare, alias[1], depth + 1)
    if members := _members(bare, kind):
        return f"({' + '.join(_size(bare, member, depth + 1) for member in members.values())})"
    return "2.0" if kind == "f16" else "4.0"


def _split(text: str) -> list[str]:
    """The parts between commas that are outside all brackets."""
    parts, angles, rounds = [""], 0, 0
    for token in re.findall(r"<<|.", text, re.DOTALL):
        rounds += (token == "(") - (token == ")")
        angles = max(angles + (not rounds) * ((token == "<") - (token == ">")), 0)
        if token == "," and not angles and not rounds:
            parts.append("")
        else:
            parts[-1] += token
    return [part for part in parts if part.strip()] or [""]


def _members(bare: str, struct: str) -> dict[str, str]:
    """The types of a struct's members, by their names with any attributes."""
    found = re.search(rf"\bstruct\s+{re.escape(struct)}\s*\{{([^}}]*)\}}", bare)
    members = [part.partition(":") for part in _split(found[1])] if found else []
    return {member.strip(): kind.strip() for member, _, kind in members}


def _without_comments(source: str) -> str:
    """The source with spaces for its comments. Block comments nest, which is beyond a regular expression."""
    text, depth, start, in_line = list(source), 0, 0, False
    for mark in _COMMENT_MARK.finditer(source + "\n"):
        if in_line:
            in_line = mark[0] != "\n"
        elif mark[0] == "/*" or (mark[0] == "//" and not depth):
            start = start if depth else mark.start()
            depth, in_line = depth + (mark[0] == "/*"), mark[0] == "//"
            continue
        elif mark[0] == "*/" and depth:
            depth -= 1
        else:
            continue
        if not (depth or in_line):
            text[start : mark.end()] = re.sub(r"[^\n]", " ", source[start : mark.end()])
    return "".join(text)


def parse(source: Source) -> Shader:
    bare, code = _without_comments(source.text), list(source.text)

    def refuse(offset: int, reason: str) -> ShaderError:
        return source.error(reason, source.position(offset))

    if "\0" in source.text:
        raise refuse(source.text.index("\0"), "WGSL cannot hold a null character.")
    declared: dict[tuple[int, int], tuple[re.Match[str], re.Match[str], re.Match[str]]] = {}
    for found in _RESOURCE.finditer(bare):
        group, binding = (
            re.compile(rf"@\s*{word}\s*\(\s*(\d+)[iu]?[\s,]*\)").search(bare, *found.span("attributes"))
            for word in ("group", "binding")
        )
        if not found["end"]:
            raise refuse(found.end("type"), "expected ';' after this declaration.")
        if group is None or binding is None:
            raise refuse(found.start("var"), f"{found['name']} needs @group and @binding, each with a plain number.")
        if (place := (int(group[1]), int(binding[1]))) in declared:
            raise refuse(binding.start(), f"{declared[place][0]['name']} has this group and binding already.")
        declared[place] = found, group, binding

    arrays: list[Binding] = []
    params: dict[str, str] = {}
    for _, (found, group, binding) in sorted(declared.items(), key=lambda item: item[0]):
        kind = "".join(found["type"].split())
        if found["space"] == "storage":
            if not (element := _ELEMENT.fullmatch(kind)):
                wanted = "array<T> with no length, where T is f32, f16, i32, u32, an atomic, or a vec2 or vec4 of them"
                raise refuse(found.start("type"), f"{found['name']} is {kind} but must be {wanted}.")
            scalar = element["scalar"] or element["atomic"] or element["long"] or _SUFFIXES[element["short"]]
            arrays.append(Binding(found["name"], scalar, int(element["lanes"] or 1), found["access"] == "read_write"))
        elif params:
            raise refuse(found.start("var"), "a kernel takes one uniform. Put all the values into one struct.")
        else:
            params = _members(bare, kind) or {found["name"]: kind}
            if not all(member.isidentifier() and held in SCALARS for member, held in params.items()):
                wanted = "f32, i32, u32, or a struct of plain members of those types"
                raise refuse(found.start("type"), f"the uniform {found['name']} must be {wanted}.")
        for attribute, number in ((group, 0), (binding, len(arrays) if found["space"] == "storage" else 0)):
            start, end = attribute.span(1)
            code[start:end] = [str(number).rjust(end - start), *[""] * (end - start - 1)]

    names = ["workgroups", *params, *(array.name for array in arrays)]
    if twice := next((each for each in names if names.count(each) > 1), None):
        raise source.error(f"two arguments of the kernel would be named {twice}. Rename one in the shader.", None)
    if not re.search(r"\bfn\s+main\b", bare):
        entry = re.search(r"@\s*compute\b[^{]*?\bfn\s+", bare)
        raise refuse(entry.end() if entry else 0, "the shader needs a @compute function named main.")
    return Shader(source, "".join(code), tuple(arrays), params)
