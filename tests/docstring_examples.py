"""Runs the examples in the docstrings of a module's public names."""

import doctest
import importlib


def assert_docstring_examples_pass(module_name, names=None):
    """Each of `names`, by default `__all__`, must have an example. Those of methods run too."""
    module = importlib.import_module(module_name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name in names or module.__all__:
        public = getattr(module, name)
        assert ">>> " in public.__doc__, f"{module_name}.{name} has no example"
        for test in doctest.DocTestFinder().find(public, name, globs={}):
            assert runner.run(test).failed == 0, test.name
