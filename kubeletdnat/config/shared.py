"""Reading the settings that another member announces. `Config.shared_settings` writes them."""

import msgspec

from kubeletdnat.config import LONGEST_SETTINGS, Config, sources
from kubeletdnat.errors import InputError

_SHARED = Config().shared_flags.keys()


def parse(text: str) -> Config | None:
    """As the flags of a gateway, or None if we cannot read them. A later version's flags are passed over."""
    if len(text) > LONGEST_SETTINGS:
        return None
    try:
        announced = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        given = {
            attribute: [value]
            for attribute, flag in sources.FLAGS.items()
            if flag.name in _SHARED and flag.name in announced
            if (value := msgspec.json.decode(announced[flag.name], type=str))
        }
        config = sources.build(given | {"role": ["gateway"]}, {})
    except (msgspec.DecodeError, InputError, RecursionError, UnicodeError):
        return None
    return config if config.access_networks else None
