"""Parses `--config=NAME_OR_FILE [--config.key=value ...]`, and stores the result as a workdir's config.json."""

import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from experiments.common import command
from experiments.configs.base import base_config
from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.inference.weights import flatten_tree

SETTINGS_FILE = "config.json"
_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"


def _find_config_file(name: str) -> Path:
    bundled = {
        path.stem: path for path in _CONFIG_DIRECTORY.glob("*.py") if "def get_config" in path.read_text("utf-8")
    }
    path = bundled.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"{name}: no such config file; the bundled configs are: {', '.join(sorted(bundled))}")
    return path


def _add_missing_keys(config: ConfigDict, defaults: ConfigDict) -> None:
    with config.unlocked():
        for key, default in defaults.items():
            if key not in config:
                config[key] = default if isinstance(default, ConfigDict) else defaults.get_ref(key)
            elif isinstance(default, ConfigDict):
                _add_missing_keys(config[key], default)


def _load_config_file(path: Path) -> ConfigDict:
    """Returns the config in `path`. A detector config gets the default of every key that it lacks."""
    argv = ["ossd", f"--config={path}"]
    values = flags.FlagValues()
    config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=argv)
    values(argv)
    config: ConfigDict = values.config
    if "model" in config:
        _add_missing_keys(config, base_config())
    return config


def _load_config_with_overrides(path: Path, overrides: Sequence[str]) -> ConfigDict:
    argv = ["ossd", *overrides]
    values = flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", _load_config_file(path), flag_values=values, sys_argv=argv)
        values(argv)
        return values.config
    except (flags.Error, KeyError, AttributeError, IndexError, TypeError, ValueError, SyntaxError, OSError) as error:
        raise InputError(f"{path.name}: {str(error).strip().splitlines()[0]}") from None


def _validate_override_keys(path: Path, overrides: Sequence[str]) -> None:
    known_keys = [key.replace("/", ".") for key in flatten_tree(_load_config_with_overrides(path, []).to_dict())]
    for override in overrides:
        key = re.split(r"[=\[]", override)[0].removeprefix("--config.")
        if key not in known_keys:
            suggestions = difflib.get_close_matches(key, known_keys, n=1)
            hint = f"; did you mean {suggestions[0]}?" if suggestions else ""
            raise InputError(f"{path.name}: has no key {key}{hint}")


def parse_settings(
    argv: Sequence[str], usage: str | None, *, default: str, flag_values: flags.FlagValues
) -> ConfigDict:
    """Returns the locked config that `argv` names, with its overrides applied.

    Args:
        argv: The command's arguments.
        usage: The text for --help.
        default: The default of --config.
        flag_values: The command's other flags, which are parsed too.
    """
    flags.DEFINE_string("config", default, "A bundled config's name, or a Python file.", flag_values=flag_values)
    overrides = []
    other_arguments = []
    arguments = iter(argv)
    for argument in arguments:
        if argument.startswith("--config."):
            overrides.append(argument if "=" in argument else f"{argument}={next(arguments, '')}")
        else:
            other_arguments.append(argument)
    positional_arguments = command.parse_flags(flag_values, other_arguments, usage)
    if positional_arguments:
        raise InputError(f"unexpected argument {positional_arguments[0]!r}")
    path = _find_config_file(flag_values.config)
    _validate_override_keys(path, overrides)
    return _load_config_with_overrides(path, overrides)


def parse_config(
    argv: Sequence[str], usage: str | None, *, default: str, flag_values: flags.FlagValues | None = None
) -> tuple[ConfigDict, Path]:
    """Returns the config of `parse_settings`, which takes the same arguments, and the required --workdir."""
    values = flags.FlagValues() if flag_values is None else flag_values
    flags.DEFINE_string("workdir", None, "The run's output directory. Running again resumes it.", flag_values=values)
    config = parse_settings(argv, usage, default=default, flag_values=values)
    if not values.workdir:
        raise InputError("--workdir is required")
    return config, Path(values.workdir).expanduser()


def read_stored_settings(workdir: Path) -> dict[str, Any]:
    """Returns the config.json of the run in `workdir`, or {} if there is no run to resume."""
    path = workdir / SETTINGS_FILE
    # A detector's checkpoints are named by step, and the rotation study's by run, ending in the seed.
    if not (path.is_file() and any(workdir.glob("checkpoints/*[0-9]"))):
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path}: corrupt; delete it to resume without checking the settings") from None


def validate_and_save_config(
    workdir: Path,
    settings: Mapping[str, Any],
    *,
    mutable_keys: Collection[str] = (),
    policy: OutputPolicy | None = None,
) -> None:
    """Writes config.json, or raises InputError if it differs from that of the run being resumed.

    Args:
        workdir: The run's directory.
        settings: The nested config values to store.
        mutable_keys: The slash-separated keys that may differ from the stored ones.
        policy: Decides whether an existing config.json may be replaced.
    """
    serialized = json.dumps(settings, indent=2)
    stored = flatten_tree(read_stored_settings(workdir))
    for key, value in flatten_tree(json.loads(serialized)).items():
        if key not in mutable_keys and stored.get(key, value) != value:
            raise InputError(
                f"{workdir}: holds a run whose {key.replace('/', '.')} is {stored[key]!r}, not {value!r}; "
                "choose another --workdir"
            )
    path = workdir / SETTINGS_FILE
    with (policy or OutputPolicy("train")).protect([path]), write_atomically(path) as temporary_path:
        temporary_path.write_text(serialized, "utf-8")
