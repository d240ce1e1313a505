"""Fails if the package reads the call stack, keeps state by thread, or patches Keras or TensorFlow.

Usage: python scripts/check_explicit.py [FOLDER]. docs/architecture.md gives the reason.
"""

import ast
import pathlib
import sys
from collections.abc import Iterator

FOREIGN = {"keras", "tf_keras", "tensorflow"}
# How the package's own modules and classes hold a Keras.
ALIASES = {"keras", "_keras", "OptimizerV2"}
STACK = {
    *("_getframe", "_current_frames", "currentframe", "getouterframes", "extract_stack"),
    *("walk_stack", "format_stack", "settrace", "setprofile", "inspect.stack", "inspect.trace"),
    *("f_back", "f_locals", "f_globals", "f_code", "tb_frame", "gi_frame"),
}
PER_THREAD = {"threading.local", "contextvars"}


def names_in(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Attribute):
        return {node.attr, ast.unparse(node)}
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        own = {alias.name for alias in node.names}
        return {str(node.module), *own, *(f"{node.module}.{name}" for name in own)}
    return set()


def foreign_names(tree: ast.AST) -> set[str]:
    """What a module imports from those packages, and what it assigns a part of them to."""
    found = set(ALIASES)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                source = getattr(node, "module", None) or alias.name
                if source.partition(".")[0] in FOREIGN:
                    found.add(alias.asname or alias.name.partition(".")[0])
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and is_foreign(node.value, found):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id for target in targets if isinstance(target, ast.Name)}
    return found


def is_foreign(node: ast.AST | None, names: set[str]) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("_keras", "__class__") or is_foreign(node.value, names)
    return isinstance(node, ast.Name) and node.id in names


def changed_object(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
        return node if node.attr == "__class__" else node.value
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setattr", "delattr")):
        return node.args[0]
    return None


def faults(source: str) -> Iterator[tuple[int, str]]:
    tree = ast.parse(source)
    foreign = foreign_names(tree)
    for node in ast.walk(tree):
        line, changed = getattr(node, "lineno", 0), changed_object(node)
        if names_in(node) & STACK:
            yield line, "reads the call stack"
        if names_in(node) & PER_THREAD:
            yield line, "passes a value by thread or context"
        is_class = isinstance(changed, ast.Call) and ast.unparse(changed.func) == "type"
        if is_class or is_foreign(changed, foreign):
            yield line, "changes a class or a module that is not ours"


def main(folder: str = "tf_optim") -> int:
    found = [
        f"{path}:{line}: {fault}"
        for path in sorted(pathlib.Path(folder).rglob("*.py"))
        for line, fault in faults(path.read_text())
    ]
    print("\n".join(found) or "Nothing reads the stack or patches Keras.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
