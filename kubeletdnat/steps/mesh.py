"""Keeping the mesh's interface and its peers right."""

import time
from collections.abc import Mapping

from chains.addresses import Address
from kubeletdnat.agenda import Agenda, Step
from kubeletdnat.host import peering, wg
from kubeletdnat.host.mesh_link import MeshLink
from kubeletdnat.host.peering import PeerEdit
from kubeletdnat.observe import journal
from kubeletdnat.plan.peers import Peer
from kubeletdnat.plan.whole import Plan
from kubeletdnat.steps.report import Report


class MeshSteps:
    def __init__(self, plan: Plan, agenda: Agenda, link: MeshLink) -> None:
        self.live_peers: Mapping[str, wg.LivePeer] = {}  # as last read
        self._plan, self._agenda, self._link = plan, agenda, link
        self._own_addresses: tuple[Address, ...] = ()
        self._unwritten: dict[str, Peer | None] = {}  # each changed peer, as it was when we last wrote

    def note(self, changed_peers: dict[str, Peer | None]) -> None:
        if changed_peers:
            self._unwritten = changed_peers | self._unwritten
            self._agenda.ask(Step.PEERS)
            if self._plan.config.routes:  # one may now cover an endpoint
                self._agenda.ask(Step.ROUTES)
        # While the cluster has forgotten us, the interface keeps the addresses that it has.
        if (own := self._plan.own_addresses()) is not None and own != self._own_addresses:
            self._own_addresses = own
            self._agenda.distrust(Step.LINK)

    def link_faults(self) -> list[str]:
        return self._link.faults(self._own_addresses)

    def read_peers(self) -> PeerEdit:
        self.live_peers = self._link.peers()
        is_first = Step.PEERS not in self._agenda.done_once
        return peering.from_device(self.live_peers, self._plan.peers, time.time(), is_first_look=is_first)

    def mend_link(self, report: Report) -> None:
        if done := self._link.mend(self._own_addresses):
            report.note_write(Step.LINK, is_unprompted=Step.LINK in self._agenda.trusted)
            journal.wrote("the mesh interface", done=done)
            self._agenda.distrust(Step.ROUTES, Step.PEERS)

    def write_peers(self, report: Report) -> None:
        edit = peering.from_changes(self._unwritten, self._plan.peers)
        if Step.PEERS not in self._agenda.trusted:
            found = self.read_peers()
            # That a known peer has announced a new endpoint is news that the interface cannot tell us.
            moved = [setting for setting in edit.write if setting.endpoint and self._unwritten[setting.key]]
            edit = PeerEdit(
                list({setting.key: setting for setting in found.write + moved}.values()), found.remove
            )
        if edit:
            edit.apply(self._plan.config.interface)
            touched = {setting.key for setting in edit.write} | set(edit.remove)
            report.note_write(Step.PEERS, is_unprompted=not touched <= self._unwritten.keys())
            journal.wrote(
                "peers", written=len(edit.write), removed=len(edit.remove), peers=len(self._plan.peers)
            )
        self._unwritten = {}
