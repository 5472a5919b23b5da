"""Our table in nft's language, spelled as `nft list` prints it."""

from collections import defaultdict

from chains.addresses import ANY_PORT, spell
from chains.nftables import layout
from chains.nftables.layout import TABLE
from chains.ruleset import Frame, Nodes, Translations, is_refusal


def whole_table(frame: Frame, translations: Translations, nodes: Nodes = ()) -> str:
    """A script for `nft -f` that puts the table in place of whatever was there."""
    blocks = "\n".join(
        f"\t{heading} {{\n" + "".join(f"\t\t{line}\n" for line in lines) + "\t}\n"
        for heading, lines in layout.blocks(frame).items()
    )
    # Delete the table whether it exists or not. nft has a word for this only from 1.0.8.
    text = f"add table inet {TABLE}\ndelete table inet {TABLE}\ntable inet {TABLE} {{\n{blocks}}}\n"
    for name, elements in _elements(frame, translations, nodes).items():
        text += f"add element inet {TABLE} {name} {{\n\t" + ",\n\t".join(elements) + "\n}\n"
    return text


def _elements(frame: Frame, translations: Translations, nodes: Nodes) -> dict[str, list[str]]:
    by_set = defaultdict(list)
    for (address, port), to in sorted(translations.items(), key=lambda item: item[0].sort_key()):
        key = spell(address) if port == ANY_PORT else f"{spell(address)} . {port}"
        if is_refusal(to):
            by_set[layout.refused_name(to.version)].append(key)
        else:
            by_set[layout.map_name(to.version)].append(f"{key} : {spell(to)}")
    for n in frame.pod_families:
        for node in sorted((one for one in nodes if one.version == n), key=int):
            by_set[layout.set_name(n)].append(spell(node))
    return by_set
