"""The public interface as lines of text. `python -m tests.unit.interface` prints today's."""

import argparse
import contextlib
import dataclasses
import inspect
from unittest import mock

import linmat as lm
from linmat import cli

# Special methods are pinned too, but for these, which only Python itself calls.
_PLUMBING = {
    "__init__",
    "__new__",
    "__repr__",
    "__str__",
    "__reduce__",
    "__getstate__",
    "__setstate__",
    "__replace__",
    "__dir__",
}


def _signature(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return f"{inspect.Signature(bare)}{' async' * inspect.iscoroutinefunction(function)}"


def members(name, thing):
    """Of a class, or of an instance, which also has the attributes that its constructor sets."""
    cls = thing if inspect.isclass(thing) else type(thing)
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    found = dict.fromkeys([*fields, *(() if thing is cls else getattr(thing, "__dict__", ()))], "")
    if issubclass(cls, tuple):
        return {name: f"({', '.join(cls._fields)})"}
    for owner in reversed(cls.__mro__):
        for key, value in vars(owner).items() if owner.__module__.startswith("linmat") else ():
            if isinstance(value, property):
                found[key] = " settable" * bool(value.fset)
            elif inspect.isroutine(value) and not (fields and key.startswith("__")):
                found[key] = _signature(getattr(cls, key))
    public = (key for key in found if not key.startswith("_") or (key.endswith("__") and key not in _PLUMBING))
    return {f"{name}.{key}": found[key] for key in public if not key.startswith("__annotate")}


def of_module(name, module):
    found = {}
    for key in module.__all__:
        value, path = getattr(module, key), f"{name}.{key}"
        if inspect.isclass(value) and issubclass(value, Exception):
            found[path] = f" is {', '.join(base.__name__ for base in value.__bases__)}"
        elif inspect.isclass(value):
            # Users get these from other calls, so their constructors are free to change.
            made_for_users = key in ("Array", "Device", "Results", "Measurement")
            found |= {path: "" if made_for_users else _signature(value), **members(path, value)}
        else:
            found[path] = _signature(value)
    return found


def of_results():
    """The objects that calls return, whose classes are not exported."""
    x = lm.zeros((1, 2), device="cpu")
    executor = lm.Executor("cpu")
    with lm.profile() as profile:
        executor.linear(x, x)
    things = {
        "lm.Device": x.device,
        "lm.Executor": executor,
        "lm.DynamicExecutor": lm.DynamicExecutor("cpu"),
        "Stats": executor.stats,
        "CallStats": executor.last_call,
        "Profile": profile,
        "Call": profile.calls[0],
        "Replay": lm.capture(lambda x: x, x),
    }
    return {key: value for name, thing in things.items() for key, value in members(name, thing).items()}


def of_command():
    caught = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with caught as parse, contextlib.suppress(SystemExit):
        cli.main([])
    found, parsers = {}, [parse.call_args.args[0]]
    for parser in parsers:
        found[parser.prog.replace(" ", ":")] = ""
        for action in parser._actions:
            if isinstance(action.choices, dict):
                parsers += action.choices.values()
            for flag in set(action.option_strings) - {"-h", "--help"}:
                found[f"{parser.prog.replace(' ', ':')}:{flag}"] = (
                    "" if action.nargs == 0 else f" default {action.default}"
                )
    return found


def current():
    """All but linmat.torch, as {name: the rest of its line}."""
    found = of_module("lm", lm) | of_results() | of_command()
    for name in ("bench", "display"):
        if hasattr(lm, name):
            found |= of_module(f"lm.{name}", getattr(lm, name))
    return found


if __name__ == "__main__":
    print(*(name + rest for name, rest in sorted(current().items())), sep="\n")
