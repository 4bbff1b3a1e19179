"""The parameters of the vendors' functions. test_signatures.py holds them to the real source."""

import inspect
import json
from pathlib import Path

PATH = Path(__file__).with_name("signatures.json")
# By package and function: names in order, with `=` after those that have a default.
RECORDED = json.loads(PATH.read_text())


def as_published(package, name, function):
    """Binds each call to the vendor's parameters, and passes on by name what was given."""
    scope = {}
    exec(f"def published({RECORDED[package][name].replace('=', '=None')}): pass", scope)
    signature = inspect.signature(scope["published"])

    def call(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        assert not given.keys() & {"args", "kwargs"}, "the vendor would ignore an argument"
        return function(**given)

    call.__signature__ = signature
    return call
