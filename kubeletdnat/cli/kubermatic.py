"""The command line with which Kubermatic starts its sidecar, in Go's flag syntax."""

from collections.abc import Mapping

from kubeletdnat.cli import parser
from kubeletdnat.config.sources import AS_KUBERMATIC, FLAGS, is_set
from kubeletdnat.errors import InputError

# The profiler's and klog's flags mean nothing here.
_IGNORED = {
    *("pprof-listen-address", "v", "vmodule", "stderrthreshold", "alsologtostderrthreshold"),
    *("log_backtrace_at", "log_dir", "log_file", "log_file_max_size", "log-flush-frequency"),
}
_IGNORED_SWITCHES = {
    "logtostderr",
    "alsologtostderr",
    "add_dir_header",
    "legacy_stderr_threshold_behavior",
    "one_output",
    "skip_headers",
    "skip_log_headers",
}
# Where Kubermatic's controller does otherwise than our defaults.
_DEFAULTS = {"backend": ["iptables"], "allowed_ports": ["any"]}
_HELP = ["run", "--help"]
_HELP_PREFACE = """\
kubeletdnat-controller is `kubeletdnat run --backend iptables`, with Go's flag syntax: one dash or two, and
a switch's value as in -log-debug=true. It accepts and ignores -pprof-listen-address and klog's flags.
Its --allowed-port is any by default, and it refuses no connection.
"""


def parse(arguments: list[str], environment: Mapping[str, str]) -> parser.Invocation:
    """With Kubermatic's behaviour wherever neither a flag nor a variable says otherwise."""
    if (translated := translate(arguments)) == _HELP:
        print(_HELP_PREFACE)
    invocation = parser.parse(translated)
    defaults = {name: texts for name, texts in _DEFAULTS.items() if not is_set(name, environment)}
    return invocation._replace(given={AS_KUBERMATIC: [], **defaults, **invocation.given})


def translate(arguments: list[str]) -> list[str]:
    """The same command line for `kubeletdnat`. Our own flags are understood too."""
    takes_value = {flag.name[2:]: bool(flag.metavar) for flag in FLAGS.values() if not flag.commands}
    takes_value |= dict.fromkeys(_IGNORED, True) | dict.fromkeys(_IGNORED_SWITCHES, False)
    translated = ["run"]
    words = iter(arguments)
    for word in words:
        name, equals, value = word.removeprefix("-").removeprefix("-").partition("=")
        if not word.startswith("-"):
            raise InputError(f"unexpected argument {word!r}; a switch takes its value as -log-debug=true")
        if name == "version":
            return ["--version"]
        if name in ("h", "help"):
            return _HELP
        if name not in takes_value:
            raise InputError(f"flag provided but not defined: -{name}")
        if not equals:
            value = next(words, "\0") if takes_value[name] else "true"
            if value == "\0":
                raise InputError(f"flag needs an argument: -{name}")
        # An empty value is Go's way to say "the default".
        if value and name not in _IGNORED | _IGNORED_SWITCHES:
            translated.append(f"--{name}={value}")
    return translated
