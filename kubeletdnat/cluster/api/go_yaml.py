"""YAML as client-go reads it: the first document, with no dates, and any tag."""

import re
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor

from kubeletdnat.errors import InputError

_TAG = "tag:yaml.org,2002:"
_TYPED = ("null", "bool", "int", "float", "binary")
_NO_NUMBER = re.compile(r".*:.*|[-+]?0[bx]_*")  # Go knows no base 60, and wants a digit
# To Go these letters are booleans everywhere. We take them as text where text is wanted.
_LETTERS = {"y": "true", "Y": "true", "n": "false", "N": "false"}
_SWITCHES = ("insecure-skip-tls-verify", "provideClusterInfo")


def load(text: bytes) -> object:
    """The error gives a line, and quotes nothing."""
    # Each takes what the other refuses: libyaml a tab after a value, PyYAML an unknown directive.
    for loader in (_PyYaml, _Libyaml):
        try:
            return loader(text).get_data()
        except Exception as error:  # PyYAML lets several kinds escape, and their text quotes the file
            mark = getattr(error, "problem_mark", None)
    raise InputError(f"bad YAML at line {mark.line + 1}" if mark else "bad YAML")


class _GoRules(Composer, SafeConstructor):
    def compose_node(self: Any, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            self.anchors.pop(self.peek_event().anchor, None)  # an anchor may be defined again
        node: Any = Composer.compose_node(self, parent, index)
        kind = node.tag.removeprefix(_TAG)
        if not isinstance(node, yaml.ScalarNode):
            if node.tag not in self.yaml_constructors:
                node.tag = f"{_TAG}map" if isinstance(node, yaml.MappingNode) else f"{_TAG}seq"
            return node
        if node.value in _LETTERS and not node.style and getattr(index, "value", None) in _SWITCHES:
            return yaml.ScalarNode(f"{_TAG}bool", _LETTERS[node.value])
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        is_typed = kind == "merge" if is_key else kind in _TYPED and not _NO_NUMBER.fullmatch(node.value)
        return node if is_typed else yaml.ScalarNode(f"{_TAG}str", node.value)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


class _PyYaml(_GoRules, yaml.SafeLoader):
    pass


class _Libyaml(_GoRules, yaml.CSafeLoader):
    def __init__(self, text: bytes) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
