from hypothesis import HealthCheck, settings

# The same examples on every run, and no deadlines, which a busy machine would miss.
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "kubelet: runs a real kubelet or builds an image, and so needs real root"
    )
