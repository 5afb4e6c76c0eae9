"""Run the plugin files that the user names, and hash the code that each of their records depends on."""

import ast
import contextlib
import hashlib
import importlib.util
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

from maha_jax.base.errors import InputError
from maha_jax.base.plugins import PluginOrigin, describe_exception, find_error_line
from maha_jax.config.plugins import Plugins, add_records

_KINDS_BY_TABLE = {"DETECTORS": "detector", "OBJECTIVES": "objective"}
_DYNAMIC_LOOKUPS = {"globals", "locals", "vars", "eval", "exec"}


def load_plugins(names: Iterable[str]) -> Plugins:
    """Run the files `names`, and return the records of their `DETECTORS` and `OBJECTIVES`.

    Raises:
        InputError: If a file is missing, raises an exception or has neither table, or as `add_records` does.
    """
    paths = tuple(dict.fromkeys(str(Path(name).expanduser().resolve()) for name in names))
    return add_records(record for path in paths for record in _read_records(path))._replace(paths=paths)


def check_files_unchanged(plugins: Plugins) -> None:
    """Raise `InputError` if the files of `plugins` now give other hashes, which a sweep's next run would record."""
    if load_plugins(plugins.paths).list_origins() != plugins.list_origins():
        raise InputError(
            f"A plugin ({', '.join(plugins.paths)}) was edited during the sweep, so its runs would differ. "
            "Run the command again, which keeps the training that the edit does not affect."
        )


def _read_records(path: str) -> Iterator[tuple[PluginOrigin, object]]:
    if not Path(path).is_file():
        raise InputError(f"There is no plugin file {path}. Pass a Python file, as in --plugin=examples/plugin.py")
    source = Path(path).read_bytes()
    sha256 = hashlib.sha256(source).hexdigest()
    module = types.ModuleType(f"maha_jax_plugin_{sha256[:16]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look up their module
    if (directory := str(Path(path).parent)) not in sys.path:
        sys.path.append(directory)  # like a script, a plugin may import the modules beside it
    try:
        tree = ast.parse(source, path)
        exec(compile(tree, path, "exec"), vars(module))  # an import could run cached bytecode of an earlier version
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"{path}, line {find_error_line(error, path) or 1}: {describe_exception(error)}") from error

    if not any(vars(module).get(table_name) for table_name in _KINDS_BY_TABLE):
        raise InputError(f"{path} defines neither DETECTORS nor OBJECTIVES. See docs/plugins.md.")
    _normalize_tree(tree)
    for table_name, kind in _KINDS_BY_TABLE.items():
        table = vars(module).get(table_name, {})
        if table is getattr(sys.modules["maha_jax"], table_name, None):  # imported, to reuse a built-in record
            continue
        if not isinstance(table, dict):
            line = _find_entry(tree, table_name, None).lineno
            raise InputError(f"{path}, line {line}: {table_name} must be a dict of records by name.")
        for name, record in table.items():
            entry = _find_entry(tree, table_name, name)
            yield PluginOrigin(kind, name, path, entry.lineno, sha256, _hash_dependencies(tree, entry)), record


def _normalize_tree(tree: ast.Module) -> None:
    """Remove the docstrings of `tree`, and split its imports into one statement for each name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    for index, statement in reversed(list(enumerate(tree.body))):
        if isinstance(statement, ast.ImportFrom):
            imports = [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
            tree.body[index : index + 1] = [ast.copy_location(node, statement) for node in imports]


def _find_entry(tree: ast.Module, table_name: str, key: object) -> ast.expr:
    """Return the expression for `key` in a table that is a dict literal, or else a reference to the whole table."""
    assignments = [statement for statement in tree.body if table_name in _list_defined_names(statement)]
    table = getattr(assignments[-1], "value", None) if assignments else None
    entry: ast.expr = ast.Name(table_name, ast.Load(), lineno=assignments[-1].lineno if assignments else 1)
    if isinstance(table, ast.Dict) and all(isinstance(node, ast.Constant) for node in table.keys):
        return {
            ast.literal_eval(node): value for node, value in zip(table.keys, table.values, strict=True) if node
        }.get(key, entry)
    return entry


def _list_defined_names(statement: ast.stmt) -> set[str]:
    """Return the names that a top-level `statement` defines; none if it may have any other effect."""
    match statement:
        case ast.FunctionDef(name=name, decorator_list=decorators):
            return {name} if all("jit" in ast.unparse(decorator) for decorator in decorators) else set()
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {(alias.asname or alias.name).partition(".")[0] for alias in aliases} - {"*"}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
            return {name} if name in _KINDS_BY_TABLE or not has_call else set()
    return set()


def _hash_dependencies(tree: ast.Module, entry: ast.expr) -> str:
    """Hash `entry` and all of `tree` but the definitions that it cannot reach, and the local modules that those import.

    An edit to a comment or to another record therefore invalidates neither a trained run nor a calibrated model.
    """
    nodes: list[ast.AST] = []
    while True:
        used_names = {node.id for root in (entry, *nodes) for node in ast.walk(root) if isinstance(node, ast.Name)}
        reachable_nodes: list[ast.AST] = [
            statement
            for statement in tree.body
            if not (names := _list_defined_names(statement)) or names & used_names or used_names & _DYNAMIC_LOOKUPS
        ]
        if len(reachable_nodes) == len(nodes):
            break
        nodes = reachable_nodes
    code = "\n".join(map(ast.unparse, (entry, *nodes))).encode()
    return hashlib.sha256(b"\0".join([code, *_read_local_imports(nodes, set())])).hexdigest()[:16]


def _read_local_imports(nodes: Iterable[ast.AST], visited_names: set[str]) -> Iterator[bytes]:
    """Yield the source of each module that `nodes` import, directly or not, except Python's and installed ones."""
    for node in (node for root in nodes for node in ast.walk(root)):
        if isinstance(node, ast.Import):
            module_names = [alias.name for alias in node.names]
        else:
            module_names = [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
        for name in (module_name.partition(".")[0] for module_name in module_names):
            if name not in visited_names and name not in (*sys.stdlib_module_names, "maha_jax", "__main__"):
                visited_names.add(name)
                for path in _list_local_sources(name):
                    source = path.read_bytes()
                    yield source
                    with contextlib.suppress(SyntaxError):  # in a file of the package that nothing imports
                        yield from _read_local_imports([ast.parse(source)], visited_names)


def _list_local_sources(module_name: str) -> list[Path]:
    spec = importlib.util.find_spec(module_name)
    if spec is None:
        return []
    paths = [Path(location) for location in spec.submodule_search_locations or [spec.origin or ""]]
    local_paths = [path for path in paths if not {"site-packages", "dist-packages"} & set(path.parts)]
    return [file for path in local_paths for file in ([path] if path.suffix == ".py" else sorted(path.rglob("*.py")))]
