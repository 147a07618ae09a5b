"""A release may add to spec/public-api.txt, but may not remove or change a line of it.

`python tests/test_public_surface.py` writes that file again.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
import typing
from inspect import Parameter

import click
import numpy as np
import pytest

import tensorstore_ckpt as tc
from support import ROOT
from support.json_fields import json_fields
from tensorstore_ckpt.cli.main import app

FROZEN = ROOT / "spec/public-api.txt"
INTEGRATIONS = ("accelerate", "distributed", "lightning", "transformers")
# Users get these from a call, so their constructors are private. So are those of the reports.
NOT_CONSTRUCTED = (tc.Checkpoint, tc.Tensor, tc.PendingSave)
SETTINGS = (tc.Rule, tc.Best)
# Another library's members, which its class does not show: a mixin has no base, and attributes are set on the instance.
THEIRS = ("Mixin.train", "Mixin.get_resumed_dataloader", "TensorstoreAccelerator.step", "TensorstoreCLI.config")
PROTOCOLS = ("__enter__", "__getitem__", "__contains__", "__iter__", "__len__", "__bool__", "__array__")


def _is_ours(value):
    return getattr(value, "__module__", "").startswith(tc.__name__)


def _is_record(value):
    return (
        isinstance(value, type) and _is_ours(value) and (dataclasses.is_dataclass(value) or hasattr(value, "_fields"))
    )


def _parameters(name, function):
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    named = [p for p in parameters if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield {
            Parameter.POSITIONAL_ONLY: f"{name} takes argument {place}{default}",
            Parameter.POSITIONAL_OR_KEYWORD: f"{name} takes {parameter.name}{default} as argument {place}",
            Parameter.KEYWORD_ONLY: f"{name} takes {parameter.name}{default}",
            Parameter.VAR_POSITIONAL: f"{name} takes further arguments",
            Parameter.VAR_KEYWORD: f"{name} takes further keywords",
        }[parameter.kind]


def _records_in(name, annotation):
    """The members of a result whose class has no public name."""
    if _is_record(annotation) and annotation.__name__ not in tc.__all__:
        yield from _members(name, annotation)
    for argument in typing.get_args(annotation):
        yield from _records_in(f"{name}[]", argument)


def _function(name, function):
    yield from _parameters(name, function)
    result = eval(function.__annotations__["return"], inspect.unwrap(function).__globals__)
    yield from _records_in(f"{name}()", result)


def _assigned(owner):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if ast.unparse(node.value) == "self"]


def _members(name, owner):
    """What overrides another library's member follows that library, and is left out."""
    ours = [base for base in owner.__mro__ if _is_ours(base)]
    theirs = [
        base for base in owner.__mro__ if base not in ours and base.__module__ not in ("builtins", "collections.abc")
    ]
    fields = typing.get_type_hints(owner) if _is_record(owner) else {}
    if hasattr(owner, "_fields"):
        yield f"{name} unpacks as ({', '.join(owner._fields)})"
    for member in {*fields, *(member for base in ours for member in (*vars(base), *_assigned(base)))}:
        if f"{name}.{member}".endswith(THEIRS):
            continue
        if member in PROTOCOLS:
            yield f"{name} supports {member}"
        elif not member.startswith("_") and not any(hasattr(base, member) for base in theirs):
            if inspect.isfunction(value := getattr(owner, member, None)):
                yield from _function(f"{name}.{member}", value)
            else:
                yield f"{name} has {member}"
                yield from _records_in(f"{name}.{member}", fields.get(member))


def _class(name, owner):
    for base in owner.__mro__[1:]:
        public = base.__name__ in tc.__all__ if _is_ours(base) else base in owner.__bases__
        if public and base is not object:
            yield f"{name} derives from {base.__name__}"
    if owner in SETTINGS or not (owner in NOT_CONSTRUCTED or _is_record(owner) or issubclass(owner, Exception)):
        yield from _parameters(name, owner.__init__) if _is_ours(owner.__init__) else [f"{name} requires ()"]
    yield from _members(name, owner)


def _command(name, command):
    parameters = command["params"]
    yield f"{name} requires {sum(parameter['required'] for parameter in parameters)} arguments"
    for option in (parameter for parameter in parameters if parameter["param_type_name"] == "option"):
        value = "" if option["is_flag"] else " VALUE..." if option["multiple"] else " VALUE"
        default = f", by default {option['default']!r}" if option["default"] else ""
        yield from (f"{name} takes {flag}{value}{default}" for flag in option["opts"])
    for word, subcommand in command.get("commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def surface():
    modules = {"tc": tc} | {
        name: importlib.import_module(f"{tc.__name__}.integrations.{name}") for name in INTEGRATIONS
    }
    facts = set(_command("tsckpt", app.to_info_dict(click.Context(app)))) | json_fields()
    for prefix, module in modules.items():
        for name in module.__all__:
            facts.add(f"{prefix} has {name}")
            if callable(value := getattr(module, name)):
                facts.update((_class if isinstance(value, type) else _function)(f"{prefix}.{name}", value))
    return facts


def test_nothing_is_removed_or_changed():
    frozen = set(FROZEN.read_text().splitlines())
    assert "tc.save takes codec='auto'" in frozen
    assert sorted(frozen - surface()) == []


def test_the_manual_names_all_of_it():
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(page.read_text() for page in ROOT.glob("docs/*.md")), re.DOTALL)
    words = set(re.findall(r"--[\w-]+|\w+", " ".join(code)))
    names = set(re.findall(r" (?:has|takes) (?!further |argument \d)([\w-]+)", FROZEN.read_text()))
    names |= set(re.findall(r" prints .*\.(\w+)$", FROZEN.read_text(), re.MULTILINE))
    assert len(names) > 100
    assert sorted(names - words - {"__version__"}) == []


@pytest.mark.parametrize(
    "call",
    [
        lambda folder, **options: tc.dumps({}, **options),
        lambda folder, **options: tc.loads(tc.dumps({}), **options),
        lambda folder, **options: tc.convert(tc.dumps({"w": np.ones(3)}), folder / "a.tsckpt", **options),
        lambda folder, **options: tc.convert(tc.dumps({"w": np.ones(3)}), folder / "a.npz", **options),
        lambda folder, **options: tc.save_async({}, folder / "a.tsckpt", **options),
        lambda folder, **options: tc.CheckpointManager(folder / "run", **options),
    ],
    ids=["dumps", "loads", "convert", "export", "save_async", "manager"],
)
def test_a_misspelt_option_is_named(call, tmp_path):
    with pytest.raises(tc.UsageError, match=r"no option 'thread'. Did you mean 'threads'"):
        call(tmp_path, thread=1)
    assert not list(tmp_path.iterdir())


if __name__ == "__main__":
    FROZEN.write_text("".join(f"{fact}\n" for fact in sorted(surface())))
