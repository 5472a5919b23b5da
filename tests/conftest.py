import gc
import os

from hypothesis import HealthCheck, settings

from tests.lab.kubelet import is_real_root

# The same examples on every run, and no deadlines, which a busy machine would miss.
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")


MARKERS = [
    "kubelet: runs a real kubelet or builds an image, and so needs real root",
    "online: installs from a package registry, and so runs on the machine's own network",
]
# In CI they run regardless, and fail.
WITHOUT_KUBELET = not is_real_root() and os.environ.get("CI") != "true"


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_ignore_collect(collection_path, config):
    # Each worker of that pass would spend seconds on loading the rest.
    if config.option.markexpr == "online" and collection_path.match("test_*.py"):
        return "mark.online" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    # Workers take whole files. With long ones first and unit tests last, they all end together.
    items.sort(key=lambda item: (item.path.parent.name == "unit", -item.path.stat().st_size))
    if WITHOUT_KUBELET:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("kubelet")])
        items[:] = [item for item in items if not item.get_closest_marker("kubelet")]


def pytest_collection_finish():
    # A full collection of all that is loaded would stall the tests' own servers and their clients.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    if WITHOUT_KUBELET:
        terminalreporter.line("Tests with a real kubelet were left out: they need root or sudo.", yellow=True)
