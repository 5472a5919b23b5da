"""Each kubeconfig goes to the real kubectl and to our client, and the API server says who has come."""

import json
import os
import random
import re
import sys
from pathlib import Path

import pytest

from tests.integration import kubeconfig_forms
from tests.lab.programs import CHECKOUT, find

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
FAMILIES = [
    "unused",
    "scalars",
    "structure",
    "clusters",
    "users",
    "plugins",
    "answers",
    "spellings",
    "merges",
]
QUICK_START = {"GOGC": "off"}
MIXTURES = int(os.environ.get("KUBECONFIG_MIXTURES", "30"))


@pytest.fixture
def forms(api):
    admin = api.authority.issue("admin", groups=["system:masters"])
    return kubeconfig_forms.Forms(api, admin, [api.token("first"), api.token("second")])


def save(form, directory):
    directory.mkdir()
    for number, content in enumerate(form.files):
        (directory / str(number)).write_bytes(content.encode() if isinstance(content, str) else content)
    return ":".join(str(directory / str(number)) for number in range(len(form.files)))


def user_in(review):
    return review.get("status", {}).get("userInfo")


def compare(api, forms, directory):
    """Returns the users that both came as, with None for a refusal."""
    paths = [save(form, directory / str(number)) for number, form in enumerate(forms)]
    (directory / "review").write_text("{}")
    # With no server in its files kubectl turns to this one, where plain HTTP is refused.
    env = {"HOME": directory, "KUBERNETES_MASTER": f"http://{api.address}:6443", "PYTHONPATH": CHECKOUT}
    whoami = Path(__file__).with_name("whoami.py")
    answers = api.host.run(sys.executable, whoami, REVIEWS, input="\n".join(paths), env=env, timeout=200)
    surprises, agreed = [], []
    for form, path, ours in zip(forms, paths, map(json.loads, answers.stdout.splitlines()), strict=True):
        command = find("kubectl"), "create", "--raw", REVIEWS, "-f", directory / "review"
        kubectl = api.host.run(*command, env=env | QUICK_START | {"KUBECONFIG": path}, input="", check=False)
        theirs = json.loads(kubectl.stdout) if kubectl.returncode == 0 else {"refused": kubectl.stderr[-200:]}
        if (user_in(ours) != user_in(theirs)) != bool(form.difference):
            surprises.append(f"{form}\n  we: {user_in(ours) or ours}\n  kubectl: {user_in(theirs) or theirs}")
        elif form.difference:
            assert bool(user_in(ours)) == (form.difference not in kubeconfig_forms.REFUSED), form
        else:
            agreed.append(user_in(ours))
    assert not surprises, "\n".join(surprises)
    return agreed


@pytest.mark.parametrize("family", FAMILIES)
def test_a_kubeconfig_is_refused_or_gives_the_same_user_as_with_kubectl(api, forms, family, tmp_path):
    agreed = compare(api, list(getattr(forms, family)()), tmp_path)
    assert any(agreed)
    assert None in agreed


def test_random_mixtures_of_harmless_forms_give_the_same_user_as_with_kubectl(api, forms, tmp_path):
    agreed = compare(api, list(forms.mixtures(random.Random(1), MIXTURES)), tmp_path)
    assert sum(map(bool, agreed)) > MIXTURES / 2


def test_the_docs_list_exactly_the_differences_from_kubectl(forms):
    page = (CHECKOUT / "kubeletdnat/cluster/README.md").read_text()
    section = page.partition("## Differences from kubectl")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)[1:]
    found = {form.difference for family in FAMILIES for form in getattr(forms, family)()}
    assert set(listed) == found - {""}
