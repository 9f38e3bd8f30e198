"""Connects the processes of a multi-host training run."""

import ipaddress
import os
import socket
from collections.abc import Mapping

import jax
from absl import flags

from ossd_jax.errors import InputError


def _is_address_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def choose_bind_address(coordinator: str) -> str | None:
    """Returns the address that process 0 listens on for the HOST:PORT `coordinator`; None means every interface.

    The service is unauthenticated, so it listens on HOST alone where that can work. Debian and Ubuntu map a host's
    own name to 127.0.1.1: process 0 then connects through loopback, and the other hosts through the network.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT, got {coordinator!r}")
    host = host.strip("[]")
    if _is_address_literal(host) or host.lower().rstrip(".").split(".")[-1] == "localhost":
        return coordinator
    try:
        addresses = [entry[4][0] for entry in socket.getaddrinfo(host, None)]
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--coordinator={coordinator}: cannot resolve {host!r}: {error}") from None
    return None if any(ipaddress.ip_address(address).is_loopback for address in addresses) else coordinator


def has_sibling_processes(environment: Mapping[str, str]) -> bool:
    """Returns whether `environment` shows that Open MPI or Slurm started several processes on a host."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"]) > 1
    return int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > int(environment.get("SLURM_STEP_NUM_NODES", 1))


def initialize_distributed(coordinator: str, *, process_count: int, process_index: int) -> None:
    """Connects process `process_index` of `process_count` to the HOST:PORT `coordinator`.

    JAX's cluster detection restricts each Slurm or Open MPI process to one GPU. It is therefore used only where
    several processes share a host; a host's only process takes all its GPUs.
    """
    if not 0 <= process_index < process_count:
        raise InputError(f"--process must be from 0 to --processes - 1 = {process_count - 1}, got {process_index}")
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_index,
        cluster_detection_method=None if has_sibling_processes(os.environ) else "deactivate",
        coordinator_bind_address=choose_bind_address(coordinator),
    )


def define_distributed_flags(flag_values: flags.FlagValues) -> None:
    """Adds --coordinator, --processes and --process to `flag_values`."""
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, for multi-host runs.", flag_values=flag_values)
    flags.DEFINE_integer("processes", None, "The number of processes, with --coordinator.", flag_values=flag_values)
    flags.DEFINE_integer("process", None, "This process's index, from 0, with --coordinator.", flag_values=flag_values)


def initialize_distributed_from_flags(flag_values: flags.FlagValues) -> None:
    """Calls `initialize_distributed` if the flags of `define_distributed_flags` are set in `flag_values`."""
    is_set = [flag_values[name].value is not None for name in ("coordinator", "processes", "process")]
    if any(is_set) and not all(is_set):
        raise InputError("--coordinator, --processes and --process must be given together")
    if flag_values.coordinator:
        initialize_distributed(
            flag_values.coordinator, process_count=flag_values.processes, process_index=flag_values.process
        )
