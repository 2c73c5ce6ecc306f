"""The rules of the layout that the import linter cannot state.

Each rule is a function from the framework's parsed modules to its offences, so that it can be shown to fire.
"""

import ast
import collections
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "param_decomp.parity"
PLUGIN = "pytest_parity"
JAX_INTERNALS = f"{PACKAGE}.programs.jax_internals"

PRIVATE_JAX = re.compile(
    r"(jax\.(_\w*[^_]|extend|interpreters)|jaxlib\.(?!version\b|__version__\b)\w+)(\.\w+)*"
)
JAX_VERSION = re.compile(
    r"""\bjax(lib)?\.(version\.)?(__version__|__version_info__)|version\(['"]jax(lib)?['"]"""
)
EQUATION = re.compile(r".*\.(eqns|invars|outvars|aval|primitive\.name)")

VERDICTS = ("pass", "fail", "inconclusive")
VIEWS = PLUGIN, f"{PACKAGE}.reports.", f"{PACKAGE}.views."
# Besides `decide`: fixed tolerances, the checks that have none, and the statuses of `parity regen`.
MAY_NAME_A_VERDICT = (
    *VIEWS,
    *(
        f"{PACKAGE}.{name}"
        for name in ("verdict.decide", "comparison.", "files.drift", "files.diff", "regen.")
    ),
)
SENTENCES = re.compile(
    r"(leaf|x)\.lines|(report|own|rerun)\.(notes|warnings)|\.weakened|\.unsimulated|^(\w+\.)?summary$|"
    r"str\(report|sentences?\("
)
STRING_METHODS = ("startswith", "endswith", "replace", "split", "partition", "find", "count")


def parsed(sources):
    """Syntax trees by module name, given sources by path. A package keeps its `__init__`."""
    return {path.removesuffix(".py").replace("/", "."): ast.parse(text) for path, text in sources.items()}


def nodes(modules, kind):
    return [
        (name, node) for name, tree in modules.items() for node in ast.walk(tree) if isinstance(node, kind)
    ]


def imported(module, node):
    """The full dotted name of each thing that an import statement names."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    origin = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
    return [f"{origin}.{alias.name}" for alias in node.names]


def private_jax(modules):
    """An import, an attribute of `jax`, and a name given to `import_module` all reach a private module."""
    reached = [
        (m, name) for m, node in nodes(modules, ast.Import | ast.ImportFrom) for name in imported(m, node)
    ]
    reached += [(m, ast.unparse(node)) for m, node in nodes(modules, ast.Attribute)]
    reached += [(m, node.value) for m, node in nodes(modules, ast.Constant) if isinstance(node.value, str)]
    return [f"{m}: {name}" for m, name in reached if m != JAX_INTERNALS and PRIVATE_JAX.fullmatch(name)]


def version_checks(modules):
    """A version may be a value of a dict, which describes a machine. Any other use could decide something."""
    recorded = {value for _, node in nodes(modules, ast.Dict) for value in node.values}
    uses = [(m, node) for m, node in nodes(modules, ast.expr) if m != JAX_INTERNALS]
    found = [
        f"{m}: {ast.unparse(node)}"
        for m, node in uses
        if isinstance(node, ast.Attribute | ast.Call) and node not in recorded and is_version(node)
    ]
    for m, node in nodes(modules, ast.ImportFrom):
        found += [
            f"{m}: {name}" for name in imported(m, node) if m != JAX_INTERNALS and JAX_VERSION.match(name)
        ]
    return found


def is_version(node):
    if isinstance(node, ast.Attribute):
        return node.attr.startswith("__version") and JAX_VERSION.fullmatch(ast.unparse(node))
    return ast.unparse(node.func).endswith("version") and JAX_VERSION.search(ast.unparse(node))


def equations(modules):
    above = {name: tree for name, tree in modules.items() if not name.startswith(f"{PACKAGE}.programs.")}
    touched = [(m, ast.unparse(node)) for m, node in nodes(above, ast.Attribute)]
    return [f"{m}: {text}" for m, text in touched if EQUATION.fullmatch(text)]


def compared_nodes(modules):
    """Collect what stands inside a comparison, where a verdict is read and not chosen."""
    return {inner for _, node in nodes(modules, ast.Compare) for inner in ast.walk(node)}


def chosen_verdicts(modules):
    compared = compared_nodes(modules)
    return [
        f"{m}:{node.lineno}: {node.value}"
        for m, node in nodes(modules, ast.Constant)
        if node.value in VERDICTS and node not in compared and not m.startswith(MAY_NAME_A_VERDICT)
    ]


def unrecorded_verdicts(modules):
    """Only the ledger makes the exceptions that carry a verdict, and it records each one first."""
    return [
        f"{m}:{node.lineno}"
        for m, node in nodes(modules, ast.Call)
        if ast.unparse(node.func).endswith(("Mismatch", "Inconclusive")) and m != f"{PACKAGE}.reports.ledger"
    ]


def read_sentences(modules):
    """A condition may not look at a report's words, and no string method may take them apart."""
    conditions = [(m, node.test) for m, node in nodes(modules, ast.If | ast.IfExp | ast.While)]
    conditions += [(m, test) for m, node in nodes(modules, ast.comprehension) for test in node.ifs]
    conditions += nodes(modules, ast.Compare)
    conditions += [
        (m, node.value) for m, node in nodes(modules, ast.Attribute) if node.attr in STRING_METHODS
    ]
    return [
        f"{m}: {ast.unparse(node)}"
        for m, node in conditions
        if SENTENCES.search(ast.unparse(node)) and not m.startswith(VIEWS)
    ]


def cycles(modules):
    """Every import counts, in a function or under TYPE_CHECKING too."""
    graph = collections.defaultdict(set)
    for module, node in nodes(modules, ast.Import | ast.ImportFrom):
        for name in imported(module, node):
            origin = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", origin, f"{origin}.__init__")
            if target := next((candidate for candidate in candidates if candidate in modules), None):
                graph[module].add(target)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [" <- ".join(error.args[1])]
    return []


def plugin_lookups(modules):
    """The modules that both use `sys.modules` and spell the plugin's name, which may be in a constant."""
    users = {m for m, node in nodes(modules, ast.Attribute) if ast.unparse(node) == "sys.modules"}
    return sorted({m for m, node in nodes(modules, ast.Constant) if node.value == PLUGIN and m in users})


@pytest.fixture(scope="module")
def framework():
    files = [ROOT / f"{PLUGIN}.py", *(ROOT / "param_decomp/parity").rglob("*.py")]
    modules = parsed({file.relative_to(ROOT).as_posix(): file.read_bytes() for file in files})
    assert JAX_INTERNALS in modules
    return modules


@pytest.mark.parametrize(
    "rule",
    [
        private_jax,
        version_checks,
        equations,
        chosen_verdicts,
        unrecorded_verdicts,
        read_sentences,
        cycles,
        plugin_lookups,
    ],
)
def test_the_framework_keeps_the_rule(framework, rule):
    assert rule(framework) == []


def miniature(sources):
    return parsed({f"param_decomp/parity/{path}": text for path, text in sources.items()})


@pytest.mark.parametrize(
    "rule, source",
    [
        (private_jax, "import jax._src.core"),
        (private_jax, "from jax._src import core"),
        (private_jax, "from jax import extend"),
        (private_jax, "def f():\n    from jax.interpreters import mlir"),
        (private_jax, "from jaxlib import _jax"),
        (private_jax, "from jaxlib.xla_client import Client"),
        (private_jax, "jax.extend.core.Literal"),
        (private_jax, "importlib.import_module('jaxlib._jax')"),
        (version_checks, "jax.__version_info__ >= (0, 9)"),
        (version_checks, "version = jaxlib.version.__version__"),
        (version_checks, "{'new': jax.__version__.startswith('0.9')}"),
        (version_checks, "Version(importlib.metadata.version('jax')) < NEW"),
        (version_checks, "from jax import __version_info__"),
        (equations, "jaxpr.eqns"),
        (equations, "equation.invars[0]"),
        (equations, "len(equation.outvars)"),
        (equations, "x.aval.shape"),
        (equations, "equation.primitive.name == 'add'"),
    ],
)
def test_only_its_own_module_may_know_the_insides_of_jax(rule, source):
    assert rule(miniature({"engine/a.py": source}))
    assert not rule(miniature({"programs/jax_internals.py": source}))
    assert bool(rule(miniature({"programs/a.py": source}))) == (rule is not equations)


@pytest.mark.parametrize(
    "rule, sources",
    [
        (chosen_verdicts, {"checks/a.py": "replace(leaf, verdict='fail')"}),
        (chosen_verdicts, {"verdict/judge.py": "verdict = 'pass' if used <= 1 else other"}),
        (unrecorded_verdicts, {"checks/a.py": "raise Inconclusive(report)"}),
        (unrecorded_verdicts, {"pins/a.py": "def refusal(): return errors.Mismatch(report)"}),
        (read_sentences, {"checks/a.py": "is_imprecise = leaf.lines[0].startswith('same formula')"}),
        (read_sentences, {"checks/a.py": "is_trusted = len(own.weakened) <= 1"}),
        (read_sentences, {"checks/a.py": "if 'wider' in str(report): ..."}),
        (read_sentences, {"diagnosis/a.py": "summary.replace('They part', 'They have parted')"}),
        (cycles, {"a.py": "from .b import B", "b.py": "if TYPE_CHECKING:\n    from .a import A"}),
        (cycles, {"a/b.py": "from .. import c", "c.py": "def f():\n    import param_decomp.parity.a.b"}),
        (cycles, {"__init__.py": "from .a import A", "a.py": "from . import B"}),
        (plugin_lookups, {"a.py": "sys.modules.get('pytest_parity')"}),
        (plugin_lookups, {"a.py": "NAME = 'pytest_parity'\nsys.modules[NAME].record()"}),
    ],
)
def test_a_breach_is_found(rule, sources):
    assert rule(miniature(sources))
