"""Reading what iptables-save prints."""

import re

from chains.errors import KernelError

# Each chain's rules in order, without the leading "-A chain".
Chains = dict[str, list[str]]

# A rule runs to the end of its line, but the quoted value of an option may hold anything, line ends too.
_OPENING = '--[a-z-]++ "'
_RULE = re.compile(rf'-A (\S+) ?((?:{_OPENING}(?:[^"\\]|\\.)*+"|(?!{_OPENING})[^ \n]++| )*+)\n', re.DOTALL)


def parse(text: str, table: str) -> Chains:
    """Anything short of the whole table is an error. It must never pass for an empty one."""
    chains: Chains | None = None
    position = 0
    while (end := text.find("\n", position)) >= 0:
        line = text[position:end]
        if line.startswith("#") or not line:
            if "incompatible" in line:
                raise _unreadable(table, "it holds rules that only nft can read; use --backend nftables")
        elif chains is None:
            if line != f"*{table}":
                break
            chains = {}
        elif line.startswith(":"):
            chains[line[1:].partition(" ")[0]] = []
        elif line == "COMMIT":
            return chains
        elif (rule := _RULE.match(text, position)) and rule[1] in chains:
            chains[rule[1]].append(rule[2])
            end = rule.end() - 1
        else:
            break
        position = end + 1
    if end < 0:
        raise _unreadable(table, "the output of iptables-save is incomplete")
    raise _unreadable(table, f"iptables-save printed {text[position:end][:80]!a}")


def _unreadable(table: str, why: str) -> KernelError:
    return KernelError(f"cannot read the {table} table: {why}")
