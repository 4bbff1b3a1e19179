"""Imports go one way, and vendors use the kit alone. Late imports count, and so do typing's."""

import ast
import dataclasses
import importlib
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import accel
from accel import plugin
from accel.attn.capabilities import needed_features
from tests.support import make_spec

ROOT = Path(__file__).parents[1]
# A layer imports only itself and those before it. The longest name that matches decides.
LAYERS = [
    "errors version settings machine",
    "utils",
    "attn",
    "attn.backends attn.dispatch",
    "kernels",
    "platform",
    "cpu dense ops",
    "compiled functional drop_in distributed",
    "bench testing",
    "plugin runtime integrations",
    "cli _compat",
]
KIT = ("accel", "accel.plugin", "accel.kernels", "accel.runtime")
PACKAGES = [*ROOT.glob("accel_*/__init__.py"), ROOT / "examples/plugin/accel_example/__init__.py"]
VENDORS = [path.parent for path in sorted(PACKAGES)]
each_vendor = pytest.mark.parametrize("vendor", VENDORS, ids=lambda folder: folder.name)


@cache
def tree_of(path):
    return ast.parse(path.read_text())


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in ROOT.glob("accel*/**/*.py")}


def imports_of(path):
    """Each module, and the name that is taken from it, if any."""
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def modules_imported_by(path):
    found = {f"{m}.{name}" if f"{m}.{name}" in MODULES else m for m, name in imports_of(path)}
    return {module for module in found if module.partition(".")[0] in MODULES}


def layer_of(module):
    ranks = {f"accel.{name}.": i for i, names in enumerate(LAYERS) for name in names.split()}
    return ranks[max((name for name in ranks if f"{module}.".startswith(name)), key=len)]


def test_no_import_circle_and_no_former_path():
    graph = {module: modules_imported_by(path) for module, path in MODULES.items()}
    assert set().union(*graph.values()) <= MODULES.keys()
    TopologicalSorter(graph).prepare()


def test_the_core_imports_only_lower_layers_and_no_vendor():
    faults = []
    for module, path in MODULES.items():
        if module.startswith("accel.") and module != "accel.__main__":
            for other in modules_imported_by(path):
                as_layer = "accel.distributed" if other == "accel" else other
                if not as_layer.startswith("accel.") or layer_of(as_layer) > layer_of(module):
                    faults.append(f"{module} imports {other}")
    assert faults == []


def test_the_core_names_no_vendors_package_backend_or_variable():
    light = [importlib.import_module(folder.name) for folder in VENDORS if folder.parent == ROOT]
    declared = ("BACKEND_NAMES", "VARIABLES")
    words = {word for each in light for name in declared for word in getattr(each, name, ())}
    pattern = "|".join([*words - {"TRITON_ATTN"}, *(each.__name__ for each in light)])
    paths = [path for module, path in MODULES.items() if module.startswith("accel.")]
    assert [path.name for path in paths if re.search(pattern, path.read_text())] == []


@each_vendor
def test_a_vendor_imports_only_the_kit(vendor):
    faults = []
    for path in vendor.rglob("*.py"):
        for module, name in imports_of(path):
            if not module.startswith("accel") or module.partition(".")[0] == vendor.name:
                continue
            if module not in KIT or name not in (None, *importlib.import_module(module).__all__):
                faults.append(f"{path.name} imports {name} from {module}")
    assert faults == []


def private_names(paths, is_definition):
    """The underscore names that classes define or, if not `is_definition`, that any code reads."""
    names = set()
    for node in (node for path in paths for node in ast.walk(tree_of(path))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) == is_definition:
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef) and is_definition:
            for member in node.body:
                targets = [*getattr(member, "targets", ()), getattr(member, "target", member)]
                names |= {getattr(each, "name", getattr(each, "id", "")) for each in targets}
    return {name for name in names if re.match(r"_[a-z]", name)}


@each_vendor
def test_a_vendor_touches_nothing_private(vendor):
    paths = [*vendor.rglob("*.py")]
    own = private_names(paths, is_definition=True)
    core = private_names([*ROOT.glob("accel/**/*.py")], is_definition=True)
    assert private_names(paths, is_definition=False) & core <= own
    for name in (module_of(path) for path in paths if vendor.parent == ROOT):
        if not re.search(r"^class \w+\(", MODULES[name].read_text(), re.MULTILINE):
            continue
        for value in vars(importlib.import_module(name)).values():
            if isinstance(value, type) and value.__module__ == name:
                bases = [base for base in value.__mro__ if base.__module__.startswith("accel.")]
                inherited = {member for base in bases for member in vars(base)}
                assert not own & inherited & vars(value).keys(), value


def test_every_field_of_a_spec_is_a_size_or_needs_a_feature():
    """So a field that is added cannot pass a backend that has never heard of it."""
    plain = make_spec("paged")
    sizes = {"attn_type", "layout", "num_heads", "num_kv_heads", "head_size", "dtype", "block_size"}
    assert not needed_features(plain)
    for field in dataclasses.fields(plain):
        if field.name not in sizes:
            changed = dataclasses.replace(plain)
            vars(changed)[field.name] = -1 if field.name == "scale" else 128
            assert needed_features(changed), field.name


def test_a_subclass_with_kernels_of_its_own_inherits_no_feature():
    class Own(plugin.SdpaBackend):
        def build_dense(self, descriptor):
            raise AssertionError("it must be refused first")

    machine = accel.get_platform("cpu").get_machine()
    assert not plugin.unsupported_reasons(Own.capabilities, machine, make_spec("dense"))
    assert plugin.unsupported_reasons(Own.capabilities, machine, make_spec("dense", window=4))
