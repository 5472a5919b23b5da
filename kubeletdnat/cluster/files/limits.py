"""How much input we take. A dump of 50,000 Nodes of 10 kB is 0.5 GB, and about 12 levels deep."""

MAX_BYTES = 2 * 2**30
MAX_DEPTH = 100
MAX_ALIAS_GROWTH = 100  # what YAML aliases may add, in multiples of the file's size
MIN_ALIAS_BYTES = 2**20  # what they may add to a file however small

TOO_LARGE = f"is larger than the limit of {MAX_BYTES // 2**30} GiB"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
TOO_MANY_ALIASES = f"aliases expand past the limit of {MAX_ALIAS_GROWTH} times the size of the file"
