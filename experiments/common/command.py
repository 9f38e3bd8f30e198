"""Flag parsing, --help and one-line error reporting for every command."""

import contextlib
import logging
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from absl import flags

from ossd_jax.errors import InputError

Main = Callable[[Sequence[str]], int]
"""Takes the arguments after the verb, and returns the exit status."""


def print_error(message: object) -> None:
    """Prints `message` to standard error, on one line."""
    print("ossd:", " ".join(str(message).splitlines()), file=sys.stderr)


def define_overwrite_flag(flag_values: flags.FlagValues) -> None:
    """Adds --overwrite, the `overwrite` argument of `OutputPolicy`, to `flag_values`."""
    flags.DEFINE_bool("overwrite", False, "Replace outputs that were made or edited outside this command.", flag_values)


def parse_flags(flag_values: flags.FlagValues, argv: Sequence[str], usage: str | None) -> list[str]:
    """Parses `argv` into `flag_values`, and returns the positional arguments. --help prints `usage` and exits.

    Each command has its own `flag_values`, so that flag names can repeat.
    """
    if {"-h", "--help"} & set(argv):
        print(f"{usage}\nFlags:")
        for name in flag_values:
            flag = flag_values[name]
            default_text = "" if flag.default in (None, False) else f" Default: {flag.default}"
            print(f"  --{name}: {flag.help}{default_text}")
        raise SystemExit(0)
    flag_values.unparse_flags()
    normalized_argv = [re.sub(r"(?<=^--)[^=]+", lambda name: name[0].replace("-", "_"), argument) for argument in argv]
    try:
        return list(flag_values(["ossd", *normalized_argv])[1:])
    except flags.Error as error:
        raise InputError(str(error)) from None


@contextlib.contextmanager
def _print_library_warnings() -> Iterator[None]:
    """Sends the log records of `ossd_jax` and `ossd_datasets` to standard error, in the format of `print_error`."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("ossd: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("ossd_jax", "ossd_datasets")]
    for logger in loggers:
        logger.addHandler(handler)
        logger.propagate = False
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = True


def run_with_error_handling(main: Main, argv: Sequence[str]) -> int:
    """Returns the exit status of `main(argv)`, printing user errors and interruptions without a traceback."""
    try:
        with _print_library_warnings():
            return main(argv)
    except InputError as error:
        print_error(error)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else error)
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
    return 1


def run_main(main: Main, argv: Sequence[str] | None = None) -> None:
    """Runs `main` on `argv`, by default the command line, and exits with its status."""
    # SIGTERM then removes temporary files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.getLogger("absl").setLevel(logging.ERROR)  # TFDS and Orbax log warnings that users cannot act on.
    sys.exit(run_with_error_handling(main, sys.argv[1:] if argv is None else argv))
