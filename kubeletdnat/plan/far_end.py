"""Which access addresses a replica must not send to, because its gateway may lead them to another node."""

from collections.abc import Mapping

from chains.addresses import Address, Destination
from chains.ruleset import Change
from kubeletdnat.cluster.member import Gateway, Member
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan.disagreement import Disagreement
from kubeletdnat.plan.doubts import Doubts
from kubeletdnat.plan.gateways import Choice
from kubeletdnat.plan.mapping import natural_access_address
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.problems import Problem, Reason
from kubeletdnat.plan.translations import TranslationTable

_NO_API: frozenset[Destination] = frozenset()


class FarEnd:
    """Rules are written before a lane changes hands. Until then we mind both the old gateway and the new."""

    def __init__(self, config: Config, table: TranslationTable) -> None:
        self.questions: tuple[str, ...] = ()
        self._config, self._table = config, table
        self._doubts = Doubts(table.target_at)
        self._disagreements: dict[str, Disagreement | None] = {}  # by a gateway's settings
        self._minded: dict[str, str] = {}  # the settings of those two, by key, if they announce any
        # For each gateway that we mind and that disagrees: its table, if we can compute that.
        self.shadows: dict[Disagreement, TranslationTable | None] = {}
        self._has_listed = self._has_adopted = False

    def disagreement(self, settings: str) -> Disagreement | None:
        """Version 0.1 announces no settings, and is taken to have ours."""
        if not settings or settings == self._config.shared_settings:
            return None
        if settings not in self._disagreements:
            found = Disagreement(self._config, settings)
            self._disagreements[settings] = found if found.differences else None
        return self._disagreements[settings]

    def apply(
        self, observations: Observations, leases: Mapping[str, Member], choice: Choice, own: Member | None
    ) -> set[str]:
        """After the table has taken in the Nodes. `leases` are the usable gateways', by key.

        Returns the further nodes to whom `objection` may now say something else.
        """
        nodes = observations.of(Node)
        theirs = [
            (key.address, change)
            for shadow in self.shadows.values()
            if shadow and nodes
            for key, change in shadow.apply(nodes, _NO_API)[0].items()
        ]
        touched, minded_before = [access for access, _ in theirs], self._minded
        is_reshadowed = self._mind(leases, choice)
        is_doubted = self._follow(nodes, self._table.handovers() + theirs)
        self._has_listed |= Node in observations.by_kind
        if own and not self._has_adopted:
            self._has_adopted = True
            self._doubts.adopt(own.report.asks)
        if is_doubted or observations.by_kind.keys() & {Gateway, Member} or minded_before != self._minded:
            touched += self._doubts.open
            self._doubts.hear({key: each.report.maps for key, each in leases.items() if each.settings})
            self.questions = self._doubts.questions(choice.in_use)
        if observations.of(Gateway):
            wanted = {*self._minded.values(), *(each.settings for each in leases.values())}
            self._disagreements = {text: each for text, each in self._disagreements.items() if text in wanted}
        if is_reshadowed:
            return set(self._table.nodes)
        return {name for access in touched for name in self._table.claimants(access)}

    def objection(self, access: Address) -> Problem | None:
        for disagreement, shadow in self.shadows.items():
            if not shadow or shadow.translations.get(Destination(access)) != self._table.target_at(access):
                detail = f"{access} may not lead to it, since {'; '.join(disagreement.differences)}"
                return Problem(Reason.SETTINGS_DIFFER, detail)
        if self._doubts.open and any(self._doubts.is_open_with(key, access) for key in self._minded):
            return Problem(
                Reason.UNCONFIRMED, f"{access} was another node's, and the gateway has yet to hear"
            )
        return None

    def _follow(self, nodes: Mapping[str, Node | None], handovers: list[tuple[Address, Change]]) -> bool:
        for name, node in nodes.items():
            for standby in self._table.nodes[name].addressing.standbys if node else ():
                self._doubts.remember(natural_access_address(standby, self._config), standby)
        # Of what came before our first list, we know nothing.
        return self._has_listed and self._doubts.follow(handovers)

    def _mind(self, leases: Mapping[str, Member], choice: Choice) -> bool:
        """Returns whether the gateways that disagree have changed."""
        # The kernel may still use one whose Lease has gone.
        minded = {
            key: settings
            for key in filter(None, (choice.in_use, choice.holders[choice.lane]))
            if (settings := leases[key].settings if key in leases else self._minded.get(key))
        }
        if minded == self._minded:
            return False
        self._minded, before = minded, self.shadows
        self.shadows = {
            each: before[each] if each in before else self._shadow(each)
            for each in filter(None, map(self.disagreement, dict.fromkeys(minded.values())))
        }
        return self.shadows != before

    def _shadow(self, disagreement: Disagreement) -> TranslationTable | None:
        if not disagreement.config:
            return None
        shadow = TranslationTable(disagreement.config)
        shadow.apply({name: entry.node for name, entry in self._table.nodes.items()}, _NO_API)
        return shadow
