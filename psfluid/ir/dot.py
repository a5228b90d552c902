"""Programs as graphs, in Graphviz's dot language."""

import itertools

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc, Role

_COLOURS = {Role.FORWARD: "lightblue", Role.BACKWARD: "moccasin", Role.OPTIMIZE: "palegreen", Role.SCHEDULE: "thistle"}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(program: ProgramDesc) -> str:
    """Operators are boxes, coloured by phase. Each value that a variable takes is an ellipse, grey if it is state."""
    drawing = _Drawing(program)
    drawing.block(program.main)
    return "\n  ".join(["digraph program {", *drawing.lines]) + "\n}\n"


class _Drawing:
    """Nodes are numbered, so that what users have named appears only inside quoted labels."""

    def __init__(self, program: ProgramDesc) -> None:
        self.program, self.numbers = program, itertools.count()
        self.lines: list[str] = []

    def node(self, label: list[str], style: str) -> str:
        node = f"n{next(self.numbers)}"
        self.lines.append(f"{node} [label={_quoted(label)}, {style}];")
        return node

    def value(self, block: BlockDesc, name: str) -> str:
        var = self.program.var(block, name)
        return self.node([name, str(var.type)], "style=filled" if var.persistable else "style=solid")

    def block(self, block: BlockDesc) -> list[str]:
        """Draw a block, and return the nodes of its operators."""
        latest: dict[str, str] = {}
        return [self.operator(block, op, latest) for op in block.ops]

    def operator(self, block: BlockDesc, op: OpDesc, latest: dict[str, str]) -> str:
        node = self.node([op.type], f"shape=box, style=filled, fillcolor={_COLOURS[op.role]}")
        for slot, names in op.inputs.items():
            for name in names:
                latest[name] = latest.get(name) or self.value(block, name)
                self.lines.append(f"{latest[name]} -> {node} [label={_quoted([slot])}];")
        for name in op.writes:
            latest[name] = self.value(block, name)
            self.lines.append(f"{node} -> {latest[name]};")
        for idx in op.blocks:
            self.lines.append(f'subgraph cluster_{next(self.numbers)} {{ label="block {idx}";')
            inner = self.block(self.program.blocks[idx])
            self.lines += ["}", *(f"{node} -> {first} [style=dashed];" for first in inner[:1])]
        return node


def _quoted(lines: list[str]) -> str:
    printable = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in printable) + '"'
