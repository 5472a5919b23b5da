"""Doctor names the webhook that refuses or delays a Lease, at both ends, and changes nothing."""

import pytest

from tests.integration.test_doctor_far_end import rights_of
from tests.integration.test_doctor_gateways import doctors
from tests.lab import eventually
from tests.lab.gateways import Gateways
from tests.lab.mesh import RIGHTS, RIGHTS_WITHOUT_BOARDS
from tests.lab.webhooks import ADMISSION, NAME, VALIDATING, CatchAll, WebhookServer


@pytest.fixture
def world(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    world.ends = [*world.replicas, *world.gateways]
    for end in world.ends:
        world.kubeconfig(end.role)
    return world


def test_with_no_board_a_lock_out_is_foretold_and_then_named(world, api):
    for end in world.ends:
        api.grant(f"mesh-{end.role}", RIGHTS_WITHOUT_BOARDS[end.role])
    for found in doctors(*world.ends):
        assert found.steps["lease"]["state"] == "warning"
        assert "could lock the tunnel out, since we lack the rights" in found.steps["lease"]["detail"]
    assert world.leases() == world.gateway_leases() == {}

    with CatchAll(api, kinds=[VALIDATING]):
        for end in world.ends:
            end.start()
        for found in doctors(*world.ends):
            found.blames("lease", f'failed calling webhook "{NAME}"', "the boards")


def test_a_refusal_or_a_delay_that_the_board_makes_up_for_is_a_warning(world, api):
    (replica,) = world.replicas
    api.grant("mesh-control-plane", RIGHTS["control-plane"] + rights_of("service-checks"))
    assert doctors(replica)[0].steps["lease"]["state"] == "ok"
    assert api.request("GET", f"{ADMISSION}/validatingadmissionpolicies")["items"] == []

    policy = WebhookServer(api, api.host, ["127.0.0.1"])
    policy.allows = lambda request: False
    with CatchAll(api, f"https://127.0.0.1:{policy.port}", "Ignore", kinds=[VALIDATING], timeout=2):
        world.start()
        for found in doctors(*world.ends):
            found.warns("lease", "our Lease is refused; the board stands in")
            found.warns("lease", f'admission webhook "{NAME}" denied the request: not by our policy')
        assert "the board stands in" in replica.command("status")

        policy.delay = 5
        eventually(world.leases, 30)
        doctors(replica)[0].warns("lease", f"it is judged by the validating webhook {NAME}")
    policy.close()
