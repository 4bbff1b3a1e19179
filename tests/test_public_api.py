"""Programs written against a release keep working. Run this as a module to record additions."""

import importlib
import inspect
from pathlib import Path

RECORD = Path(__file__).with_name("public_api.txt")
MODULES = (
    "",
    ".plugin",
    ".kernels",
    ".ops",
    ".distributed",
    ".testing",
    ".runtime",
    ".integrations.transformers",
    ".integrations.diffusers",
)


def described(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        signature = inspect.signature(value)
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        yield f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
        return
    yield name
    if inspect.isclass(value) and value.__module__.startswith("accel"):
        own = (vars(base) for base in value.__mro__ if base.__module__.startswith("accel"))
        for member in {key for keys in own for key in keys if key == "__init__" or key[0] != "_"}:
            yield from described(f"{name}.{member}", getattr(value, member))


def public_api():
    modules = [importlib.import_module(f"accel{suffix}") for suffix in MODULES]
    names = ((module, name) for module in modules for name in module.__all__)
    return {
        line for m, name in names for line in described(f"{m.__name__}.{name}", vars(m).get(name))
    }


def test_no_name_or_argument_has_changed_unseen():
    assert public_api() == set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(public_api())))
