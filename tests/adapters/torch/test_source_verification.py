"""Routes come only from source that matches the running code.

All layers have the same width, and run in reverse registration order. So the head is `a` if the
correct source is read, and `c` if no source is.
"""

import copy
import functools
import linecache
import runpy
from types import MethodType

import pytest
import torch
from torch import nn

from mimuon.adapters.torch import MiMuon
from mimuon.adapters.torch.definitions import find_definition

from .test_dataflow import BaseModel, ReverseOrder
from .test_routes import get_head_names

SOURCE = """\
from __future__ import annotations
import torch

class Model(BaseModel):
    def forward(self, x):
        def activate(y: Undefined) -> Undefined:
            return torch.softmax(y, dim=0)
        if self.training:
            x = activate(x)
            x = self.c(x)
        return self.a(self.b(x))
"""
SWAPPED_SOURCE = SOURCE.replace("self.a(self.b(x))", "self.b(self.a(x))")


def get_note(model):
    return MiMuon(model, lr=1).report().note


def assert_source_is_read(model, expected_heads="a"):
    assert (get_head_names(model), get_note(model)) == (expected_heads, None)


def assert_source_is_not_read(model):
    assert get_head_names(model) == "c"
    assert "without source" in get_note(model)


def import_model(path, source=SOURCE):
    path.write_text(source)
    return runpy.run_path(str(path), {"BaseModel": BaseModel})["Model"]()


@pytest.mark.parametrize(
    "edited_source",
    [
        SWAPPED_SOURCE,
        SOURCE.replace("    x = self.c(x)", "x = self.c(x)"),
        SOURCE.replace("dim=0", "out=0"),
        SOURCE.replace("(self, x)", "(self, *, x)"),
        SOURCE[:-8],
        "",
        None,
    ],
    ids=["swapped", "dedented", "nested", "signature", "truncated", "emptied", "deleted"],
)
def test_edited_source_is_not_used(tmp_path, edited_source):
    model = import_model(path := tmp_path / "model.py")
    if edited_source is None:
        path.unlink()
    else:
        path.write_text(edited_source)
    assert_source_is_not_read(model)


def test_moved_method_is_found(tmp_path):
    model = import_model(path := tmp_path / "model.py")
    path.write_text(
        SWAPPED_SOURCE + SOURCE.replace("        if", "        # A comment.\n        if")
    )
    assert_source_is_read(model)


def test_reloaded_file_replaces_cached_source(tmp_path):
    assert_source_is_read(import_model(path := tmp_path / "model.py"))
    assert_source_is_read(import_model(path, SWAPPED_SOURCE + "\n"), "b")


def test_notebook_cell_is_read(monkeypatch):
    filename, namespace = "<ipython-input-1-0>", {"BaseModel": BaseModel}
    entry = len(SOURCE), None, SOURCE.splitlines(keepends=True), filename
    monkeypatch.setitem(linecache.cache, filename, entry)
    exec(compile(SOURCE, filename, "exec"), namespace)
    assert_source_is_read(namespace["Model"]())


def test_asserts_closures_and_private_names_are_read():
    width = 8

    class Private(BaseModel):
        def __project(self, x):
            assert isinstance(self, Private), """A string
on two lines."""
            return self.b(self.c(x))

        def forward(self, x):
            if x.ndim:
                assert x.shape[-1] == width
            return self.a(self.__project(x))

    class Derived(Private):
        def forward(self, x):
            return super().forward(x)

    assert "@pytest_ar" in Private.forward.__code__.co_names
    assert_source_is_read(Derived())


def test_torch_methods_match_their_source():
    classes = nn.Sequential, nn.TransformerEncoderLayer, nn.MultiheadAttention, nn.LSTM
    for function in (*(cls.forward for cls in classes), nn.Sequential.__add__):
        assert find_definition(function.__code__).name == function.__name__


def decorate(function):
    def wrapper(*args, **kwargs):
        wrapper.call_count += 1
        return function(*args, **kwargs)

    wrapper.call_count = 0
    return wrapper


def decorate_with_same_name(function):
    def forward(self, x):
        return function(self, x)

    return forward


@pytest.mark.parametrize(
    "decorator",
    [decorate, decorate_with_same_name, lambda x: decorate(torch.enable_grad()(decorate(x)))],
)
def test_decorator_without_wraps_is_unwrapped(decorator):
    class Decorated(BaseModel):
        forward = decorator(ReverseOrder.forward)

    assert_source_is_read(Decorated())


def test_wrapper_that_calls_a_layer_is_read_with_its_method():
    def append_layer(function):
        def wrapper(self, x):
            return self.b(function(self, x))

        return wrapper

    class Decorated(BaseModel):
        @append_layer
        def forward(self, x):
            return self.a(self.c(x))

    assert_source_is_read(Decorated(), "b")


def test_opaque_wrapper_is_reported():
    def decorate_opaquely(function):
        registry = {"function": function}

        def wrapper(self, x):
            return registry["function"](self, x)

        return wrapper

    class Decorated(BaseModel):
        forward = decorate_opaquely(ReverseOrder.forward)

    assert_source_is_not_read(Decorated())


def test_method_that_copies_a_docstring_is_not_unwrapped():
    class Documented(ReverseOrder):
        @functools.wraps(ReverseOrder.forward)
        def forward(self, x):
            return self.b(self.a(self.c(x)))

    assert_source_is_read(Documented(), "b")


def test_instance_forward_replaces_class_forward():
    def run_reordered(self, x):
        return self.b(self.a(self.c(x)))

    model = ReverseOrder()
    original = model.forward
    model.forward = MethodType(run_reordered, model)
    assert_source_is_read(model, "b")
    model.forward = functools.partial(run_reordered, model)
    assert_source_is_not_read(model)
    for wrapper in (decorate(original), torch.enable_grad()(original)):
        model.forward = wrapper
        assert_source_is_read(model)


def test_note_is_printed_and_kept_by_copies_and_groups():
    namespace = {"BaseModel": BaseModel}
    exec(SOURCE, namespace)
    model = namespace["Model"]()
    optimizers = [MiMuon([x], lr=1, model=model) for x in (model.a.weight, model.b.weight)]
    optimizers += [copy.deepcopy(optimizers[0]), MiMuon([{"params": model}], lr=1)]
    for optimizer in optimizers:
        assert "Note: routes were found without source for Model.forward" in str(optimizer.report())


def test_torch_modules_give_no_note():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    assert get_note(nn.Sequential(encoder, nn.Linear(8, 3))) is None


@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
def test_torchscript_model_is_routed_without_source():
    assert_source_is_not_read(torch.jit.script(ReverseOrder()))
