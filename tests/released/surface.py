"""What a release offers to programs: names, signatures, commands and settings, as plain JSON.

`python -m tests.released.surface > tests/released/COMMIT.json` records a new release.
"""

import importlib
import inspect
import json
import pkgutil

import click

from param_decomp import decomposition, parity
from param_decomp.parity import strategies
from param_decomp.parity.cli.main import main


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else spelled(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def spelled(default):
    return default.__name__ if callable(default) and hasattr(default, "__name__") else repr(default)


def model_names():
    """Every public function, class, method and constant of the model's modules."""
    found = {}
    for info in pkgutil.walk_packages(decomposition.__path__, f"{decomposition.__name__}."):
        module = importlib.import_module(info.name)
        for name, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == info.name
            if name[0] == "_" or not (is_own or name.isupper()):
                continue
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            has_signature = is_own and callable(value) and not is_error
            found[f"{info.name}:{name}"] = parameters(value) if has_signature else None
            for attribute, member in vars(value).items() if is_own and inspect.isclass(value) else ():
                if attribute[0] != "_":
                    signature = parameters(member) if inspect.isfunction(member) else None
                    found[f"{info.name}:{name}.{attribute}"] = signature
    return found


def framework_names():
    found = {f"strategies.{name}": parameters(getattr(strategies, name)) for name in strategies.__all__}
    for name in parity.__all__:
        value = getattr(parity, name)
        # Of the classes, users construct only `Case`.
        found[name] = parameters(value) if name == "Case" or not inspect.isclass(value) else None
    found["Baseline.compare"] = parameters(parity.Baseline.compare)
    found["frozen().check"] = parameters(parity.frozen("any.npz").check)
    found["pin().check"] = parameters(parity.pin(empty_generator()).check)
    return found


def empty_generator():
    namespace = {"__file__": __file__}
    exec("def generator(): pass", namespace)
    return namespace["generator"]


def commands():
    found = {}
    for name in main.list_commands(None):
        for option in main.get_command(None, name).params:
            if isinstance(option, click.Option):
                shape = {"flag": option.is_flag, "repeats": option.multiple}
                found |= {f"{name} {spelling}": shape for spelling in option.opts}
            else:
                found[f"{name} argument {sum(key.startswith(f'{name} argument') for key in found)}"] = {
                    "count": option.nargs
                }
    return found


def surface():
    return {"framework": framework_names(), "model": model_names(), "commands": commands()}


if __name__ == "__main__":
    sections = (
        f"{json.dumps(title)}: {{\n"
        + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items())
        for title, rows in surface().items()
    )
    print("{" + "\n},\n".join(sections) + "\n}}")
