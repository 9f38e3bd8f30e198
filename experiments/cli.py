"""`ossd VERB ...`, which runs `python -m experiments.VERB ...` and imports only what that needs."""

import importlib
from collections.abc import Sequence

from experiments.common import command
from ossd_jax import __version__
from ossd_jax.errors import InputError

VERBS = {
    "demo": "detect vehicles in a synthetic scene",
    "detect": "detect vehicles in images",
    "count": "count the vehicles of a layer by zone, with no new detection",
    "compare": "find the vehicles that arrived, departed or stayed between two dates",
    "track": "track vehicles in a video, with speeds and counts",
    "evaluate": "score a model or its detections against labels",
    "train": "train a model",
    "convert": "convert labels between formats",
    "inspect": "summarize a labelled dataset",
    "export": "export a model to ONNX",
}
# A module named `inspect` would shadow the standard library's under `python experiments/train.py`.
_MODULE_BY_VERB = {"inspect": "inspect_labels"}


def _format_usage() -> str:
    verb_lines = [f"  {verb:10}{description}" for verb, description in VERBS.items()]
    return "\n".join(["Usage: ossd VERB [--help] ...", "", *verb_lines])


def dispatch_command(argv: Sequence[str]) -> int:
    """Runs the verb `argv[0]` with the remaining arguments, and returns its exit status."""
    verb = argv[0] if argv else "--help"
    if verb == "--version":
        print(__version__)
        return 0
    if verb in ("-h", "--help", "help"):
        print(_format_usage())
        return 0
    if verb not in VERBS:
        raise InputError(f"VERB must be one of {', '.join(VERBS)}, got {verb!r}")
    module = importlib.import_module(f"experiments.{_MODULE_BY_VERB.get(verb, verb)}")
    return int(module.main(argv[1:]))


def main() -> None:
    """Runs the `ossd` console script."""
    command.run_main(dispatch_command)


if __name__ == "__main__":
    main()
