"""Kernel parameter structs. One table gives both the C++ definition and the host's packing."""

import struct

# Each C++ type's `struct` format, size and alignment.
_POINTER = "Q", 8, 8
_TYPES = {
    "int": ("i", 4, 4),
    "float": ("f", 4, 4),
    "i64": ("q", 8, 8),
    "TensorMap": ("128s", 128, 64),
}


class Struct:
    """A struct whose fields are the keywords, in order. A `Struct` as a field is given as bytes.

    Attributes:
        pack: takes the base's bytes, if there is a base, and then the fields in order.
        definition: the C++. All padding is spelt out, so asserting the size checks each offset.
    """

    def __init__(
        self, name: str, base: "Struct | None" = None, /, **fields: "str | Struct"
    ) -> None:
        self.name, self.base, self.fields = name, base, fields
        self.size: int = base.size if base else 0
        self.alignment: int = base.alignment if base else 1
        self._format, self._members = f"={self.size}s" if base else "=", ""
        for field, kind in fields.items():
            if isinstance(kind, Struct):
                code, size, alignment, kind = f"{kind.size}s", kind.size, kind.alignment, kind.name
            else:
                code, size, alignment = _POINTER if kind.endswith("*") else _TYPES[kind]
            self._pad_to(alignment)
            self._add(f"{kind} {field}", code, size)
            self.alignment = max(self.alignment, alignment)
        self._pad_to(self.alignment)
        layout = struct.Struct(self._format)
        self.pack, self.unpack = layout.pack, layout.unpack
        head = f"{name} : {base.name}" if base else name
        self.definition = (
            f"struct {head} {{\n{self._members}}};\n"
            f'static_assert(sizeof({name}) == {self.size}, "the host packs another layout");\n'
        )

    def pack_named(self, *base: bytes, **values: float) -> bytes:
        """Packs by name, which is too slow for each step. Fields that are left out are zero."""
        if unknown := values.keys() - self.fields.keys():
            raise TypeError(f"{self.name} has no field {min(unknown)}")
        return self.pack(*base, *[values.get(field, 0) for field in self.fields])

    def _add(self, member: str, code: str, size: int) -> None:
        self._members += f"  {member};\n"
        self._format += code
        self.size += size

    def _pad_to(self, alignment: int) -> None:
        if gap := -self.size % alignment:
            self._add(f"char padding_{self.size}[{gap}]", f"{gap}x", gap)


def header(*structs: Struct) -> str:
    return "#pragma once\n" + "".join(each.definition for each in structs)


def config(**constants: int) -> str:
    """The C++ type `Config`, with these constants as members in upper case."""
    members = (f"  static constexpr int {k.upper()} = {int(v)};\n" for k, v in constants.items())
    return f"struct Config {{\n{''.join(members)}}};\n"
