"""Who may import whom. A sub-package's rule is the last line of its docstring: `Imports: views.spec.`

It may import what that line names, whatever those may, and the shared modules. A name may be that of a
single module, which brings what it imports.
"""

import ast
import functools
import os
import re
import subprocess
import sys
from pathlib import Path, PurePath

import pytest

from tests.support.daemons import environment
from tests.support.jobs import ROOT

LAYERS = {
    "mesh": {"mesh"},
    "kernels": {"kernels"},
    "views": {"mesh", "kernels", "views"},
    "peers": {"mesh", "kernels", "views", "peers"},
}
PEERS_HELPERS = {f"peers.{name}" for name in ("text", "logs", "files", "fingerprint", "tether")}
IMPURE = {"zmq", "socket", "time", "datetime", "threading", "asyncio", "os", "pathlib", "subprocess"}
ONLY_IMPORTERS = {
    "torch": ("views/pytorch/",),
    "ray": ("peers/launch/ray_",),
    "kernels.cubic": ("kernels/cubic/", "views/cubic.py", "views/programs.py"),
    "views.cubic": ("views/programs.py",),
}

#: It only gives public names to what the top layer defines.
FACADE = ROOT / "mesh/torch.py"
#: The text of each source file, by its path. os.walk does not follow the symbolic links in mesh/.
SOURCE = {
    Path(folder, name).relative_to(ROOT).as_posix(): Path(folder, name).read_text()
    for layer in LAYERS
    for folder, _, names in os.walk(ROOT / layer)
    for name in names
    if name.endswith((".py", ".cu", ".cuh")) and Path(folder, name) != FACADE
}


def module_of(path):
    """Ours are named by their folders: `views.spec.job`, and not `mesh.views.spec.job`."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def unit_of(module):
    """The sub-package that holds a module, or else the module itself."""
    return ".".join(module.split(".")[:2])


def layer_of(module):
    return module.partition(".")[0]


@functools.cache
def written_imports(text):
    """Also those inside functions and under TYPE_CHECKING. A relative one starts with a dot."""
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names]
    return names


def reached_from(start, arrows):
    found, todo = set(), arrows(start)
    while todo:
        found |= todo
        todo = set().union(*map(arrows, todo)) - found
    return found


class Tree:
    def __init__(self, source):
        self.source = source
        python = {path: text for path, text in source.items() if path.endswith(".py")}
        self.modules = set(map(module_of, python))
        self.packages = {unit_of(module_of(path)) for path in python if len(PurePath(path).parts) > 2}
        #: Pairs of a file and a name as it is written there, and of a file and the module of ours it means.
        self.written = [(path, name) for path, text in python.items() for name in written_imports(text)]
        self.ours = {(path, self._resolve(name)) for path, name in self.written if layer_of(name) == "mesh"}
        self.declared = {package: self._declared(package) for package in self.packages}

    def _resolve(self, name):
        name = re.sub(r"^mesh\.(?=(kernels|views|peers)\b)", "", name)
        while name not in self.modules:
            name = name.rpartition(".")[0]
        return name

    def _declared(self, package):
        """None unless the docstring first says what belongs there, and ends with the rule."""
        text = self.source.get(f"{package.replace('.', '/')}/__init__.py", "")
        rule = re.fullmatch(r".+\n\s*Imports: (.+)\.", ast.get_docstring(ast.parse(text)) or "", re.S)
        return rule and set(re.split(r",\s+", rule[1])) - {"no other sub-package"}

    def used_by(self, unit):
        return {unit_of(module) for path, module in self.ours if unit_of(module_of(path)) == unit} - {unit}

    def arrows_from(self, unit):
        return (self.declared[unit] or set()) if unit in self.packages else self.used_by(unit)

    def allowed(self, package):
        found = {package} | reached_from(package, self.arrows_from)
        contract = {name for name in self.modules - self.packages if re.fullmatch(r"mesh\.\w+", name)}
        shared = {*LAYERS, *contract, *PEERS_HELPERS}
        return found | {name for name in shared if layer_of(name) in LAYERS[layer_of(package)]}


def every_package_states_its_imports(tree):
    units = set(map(unit_of, tree.modules))
    for package, names in tree.declared.items():
        if names is None:
            yield f"the docstring of {package} must say what belongs there, and end with `Imports: ...`"
        yield from (f"{package} names {name}, which does not exist" for name in (names or set()) - units)


def packages_import_what_they_state(tree):
    allowed = {package: tree.allowed(package) for package in tree.packages}
    for path, module in tree.ours:
        if (package := unit_of(module_of(path))) in allowed and unit_of(module) not in allowed[package]:
            yield f"{path} imports {module}"


def there_is_no_cycle(tree):
    arrows = functools.cache(lambda unit: tree.arrows_from(unit) | tree.used_by(unit))
    for unit in set(map(unit_of, tree.modules)):
        if unit in reached_from(unit, arrows):
            yield f"{unit} is on a cycle of imports, stated or real"


def no_import_points_up_a_layer(tree):
    for path, module in tree.ours:
        if layer_of(module) not in LAYERS[layer_of(module_of(path))]:
            yield f"{path} imports {module}"


def our_imports_start_with_mesh(tree):
    """Under a second name, a module would be loaded twice."""
    for path, name in tree.written:
        if layer_of(name) in ("", "kernels", "views", "peers"):
            yield f"{path} imports {name}"


def nothing_is_unpickled(tree):
    return (f"{path} imports {name}" for path, name in tree.written if layer_of(name) == "pickle")


def the_core_has_no_sockets_clocks_or_threads(tree):
    for path, name in tree.written:
        if path.startswith("mesh/") and layer_of(name) in IMPURE:
            yield f"{path} imports {name}"


def the_core_is_entered_only_through_its_package(tree):
    for path, module in tree.ours:
        is_inner = layer_of(module) == "mesh" and unit_of(module) in tree.packages and module != "mesh.core"
        if is_inner and not path.startswith("mesh/"):
            yield f"{path} imports {module}"


def pytorch_ray_and_the_cubic_stay_in_their_own_modules(tree):
    for path, name in (*tree.written, *tree.ours):
        for kept, importers in ONLY_IMPORTERS.items():
            if f"{name}.".startswith(f"{kept}.") and not path.startswith(importers):
                yield f"{path} imports {name}"


def kernels_know_nothing_of_zeromq(tree):
    for path, text in tree.source.items():
        if path.startswith("kernels/") and re.search("zmq|zeromq", text, re.I):
            yield f"{path} mentions ZeroMQ"


#: Each rule, and files that break it.
RULES = {
    every_package_states_its_imports: [
        ("views/new/module.py", ""),
        ("views/new/__init__.py", '"""Imports: views.spec."""'),
        ("views/new/__init__.py", '"""New.\n\nImports: views.absent.\n"""'),
    ],
    packages_import_what_they_state: [
        ("views/spec/new.py", "def f():\n    from mesh.views import layers"),
        ("kernels/cpu/new.py", "import mesh.kernels.nn"),
        ("peers/net/new.py", "from mesh.peers.client import Client"),
    ],
    there_is_no_cycle: [
        ("kernels/core/__init__.py", '"""Core.\n\nImports: kernels.nn.\n"""'),
        ("mesh/errors.py", "import mesh.core"),
    ],
    no_import_points_up_a_layer: [
        ("kernels/new.py", "from mesh import errors"),
        ("mesh/core/new.py", "from mesh import views"),
        ("views/new.py", "from mesh.peers import Client"),
    ],
    our_imports_start_with_mesh: [("mesh/new.py", "from . import log"), ("peers/new.py", "import views.api")],
    nothing_is_unpickled: [("peers/store/new.py", "from pickle import loads")],
    the_core_has_no_sockets_clocks_or_threads: [("mesh/state/new.py", "from time import monotonic")],
    the_core_is_entered_only_through_its_package: [
        ("peers/node/new.py", "from mesh.core import lockstep"),
        ("views/new.py", "import mesh.exchange"),
    ],
    pytorch_ray_and_the_cubic_stay_in_their_own_modules: [
        ("views/training/new.py", "import torch.nn"),
        ("peers/launch/new.py", "import ray"),
        ("peers/fused/new.py", "from mesh.kernels import cubic"),
        ("peers/node/new.py", "from mesh.views.cubic import Cubic"),
    ],
    kernels_know_nothing_of_zeromq: [("kernels/cpu/new.cu", "int zmq_send();")],
}


@pytest.mark.parametrize("rule", RULES)
def test_the_source_keeps_the_rule(rule):
    assert not (broken := sorted(set(rule(Tree(SOURCE))))), "\n".join(broken)


@pytest.mark.parametrize(("rule", "planted"), [(rule, file) for rule in RULES for file in RULES[rule]])
def test_the_rule_catches_a_planted_file(rule, planted):
    assert set(rule(Tree(SOURCE | dict([planted])))) - set(rule(Tree(SOURCE)))


def test_the_rules_name_files_that_exist():
    tree = Tree(SOURCE)
    assert tree.modules >= PEERS_HELPERS and set(map(layer_of, tree.packages)) == set(LAYERS)
    for kept, importers in ONLY_IMPORTERS.items():
        assert any(f"{name}.".startswith(f"{kept}.") for _, name in (*tree.written, *tree.ours)), kept
        assert all(any(path.startswith(start) for path in SOURCE) for start in importers), kept


def test_the_facade_only_names_things_and_nothing_uses_it():
    kinds = {type(node) for node in ast.parse(FACADE.read_text()).body}
    assert kinds == {ast.Expr, ast.ImportFrom, ast.Assign}
    assert not [path for path, name in Tree(SOURCE).written if name.startswith("mesh.torch")]


def loads_numba(code):
    command = sys.executable, "-c", f"{code}\nimport sys; print('numba' in sys.modules)"
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {"True": True, "False": False}[done.stdout.split()[-1]]


def test_jobs_and_data_are_read_without_numba():
    light = sorted(name for name in Tree(SOURCE).modules if unit_of(name) in ("views.spec", "views.data"))
    assert {"views.spec.job", "views.data.tables.source"} < set(light)
    assert not loads_numba("\n".join(f"import mesh.{name}" for name in light))
    assert loads_numba("import mesh.views.api")


def test_control_commands_load_no_numba(make_group, tmp_path):
    commands = ["init --paused", "set-lr 0.01", "task", "op 0", "resume", "pause", "status --parameters"]
    commands += [f"dump --out {tmp_path}/view.bin", f"export --out {tmp_path}/model", "stop"]
    group = make_group(1)
    calls = [[*command.split(), "--to", group.endpoints[0]] for command in commands]
    calls.insert(-1, ["monitor", group.endpoints[0], "--once"])
    code = f"from mesh.peers.cli import app\nfor call in {calls}: app(call, standalone_mode=False)"
    assert not loads_numba(code) and group.exit_status(0) == 0
