"""Which backend to use, and why."""

from typing import NamedTuple

from chains.backend import Backend
from chains.errors import KernelError, NotPermittedError, UnavailableError
from chains.iptables.backend import Iptables
from chains.nftables.backend import Nftables
from chains.ruleset import Frame, RouterFrame


class Choice(NamedTuple):
    backend: Backend
    why: str
    others: list[Backend]


def every_backend(frame: Frame, max_chain_rules: int) -> list[Backend]:
    """Best first."""
    if isinstance(frame, RouterFrame):
        return [Nftables(frame)]
    return [Nftables(frame), *(Iptables(variant, frame, max_chain_rules) for variant in ("nft", "legacy"))]


def choose(request: str, backends: list[Backend]) -> Choice:
    """Keep the backend that holds our rules, else take the first that works. "iptables" means either."""

    def chosen(backend: Backend, why: str) -> Choice:
        return Choice(backend, why, [other for other in backends if other is not backend])

    candidates = [backend for backend in backends if request == "auto" or backend.name.startswith(request)]
    if len(candidates) == 1:
        try:
            candidates[0].check()
        except UnavailableError:
            raise
        except KernelError:
            pass  # it may pass, and each round that it fails reports it
        return chosen(candidates[0], "it was asked for")
    if holder := next(filter(_holds_rules, candidates), None):
        return chosen(holder, "it already holds our rules")
    faults: dict[str, str] = {}
    for backend in candidates:
        try:
            backend.check()
        except KernelError as error:
            faults[backend.name] = str(error)
        else:
            return chosen(backend, "; ".join(["it is the first that works", *_each(faults)]))
    raise KernelError("no netfilter backend works: " + "; ".join(_each(faults)))


def remove_from(backends: list[Backend]) -> tuple[list[str], list[str]]:
    """One failure stops no other. Returns those that had rules of ours, and why some cannot be read."""
    cleaned, unread, faults = [], {}, {}
    for backend in backends:
        try:
            if backend.remove():
                cleaned.append(backend.name)
        except NotPermittedError as error:
            unread[backend.name] = str(error)
        except UnavailableError:
            continue
        except KernelError as error:
            faults[backend.name] = str(error)
    if faults:
        raise KernelError("cannot remove our rules: " + "; ".join(_each(faults)))
    return cleaned, _each(unread)


def holders(backends: list[Backend]) -> list[str]:
    return [backend.name for backend in backends if _holds_rules(backend)]


def _holds_rules(backend: Backend) -> bool:
    try:
        return backend.holds_rules()
    except KernelError:
        return False  # `check` meets the same fault, and reports it


def _each(faults: dict[str, str]) -> list[str]:
    """One phrase for each distinct fault: a missing privilege stops all backends alike."""
    names: dict[str, list[str]] = {}
    for name, fault in faults.items():
        names.setdefault(fault, []).append(name)
    return [f"{', '.join(sharing)}: {fault}" for fault, sharing in names.items()]
