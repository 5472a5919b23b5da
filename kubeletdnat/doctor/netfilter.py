"""Are our rules in the kernel, and does a packet get to them?"""

from chains import choice
from chains.addresses import Destination
from chains.foreign.survey import Survey
from kubeletdnat.config import CONTROL_PLANE, GATEWAY
from kubeletdnat.doctor.case import RESTORE, Case
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, skipped, warning
from kubeletdnat.plan import roles

_MOST_SURVEYED = 200
# Words by which a fixed rule tells its purpose, in either backend's language.
_PURPOSES = {"masquerade": ("masquerade", "hide"), "filter": ("relay", "seal")}


def _missing(case: Case, purpose: str) -> list[str]:
    def purpose_of(line: str) -> str:
        text = line.replace(case.config.chain_name, "").lower()
        return next(
            (name for name, words in _PURPOSES.items() if any(word in text for word in words)), "jump"
        )

    return [line for line in case.rules.missing if purpose_of(line) == purpose]


def check_rule(case: Case) -> Finding:
    if not case.translations:
        return skipped("there is no translation to look for")
    wrong = []
    for outcome, key, to in case.translations:
        if case.rules.affects(key):
            change = case.rules.translations.get(key)
            instead = f"goes to {change.before}" if change and change.before else "is not translated"
            wrong.append(f"{key} of {outcome.node.name} should go to {to}, but {instead}")
    if wrong:
        return broken(first_of(wrong), RESTORE)
    if case.asked_for:
        return ok(", ".join(f"{key} -> {to}" for _, key, to in case.translations[:4]))
    if case.rules.translations:
        return warning(
            f"{count(len(case.rules.translations), 'translation')} in the kernel for no node", RESTORE
        )
    return ok(f"{count(len(case.translations), 'translation')} in the kernel")


def check_jump(case: Case) -> Finding:
    if missing := _missing(case, "jump"):
        return broken(f"packets never reach the translations; missing: {first_of(missing)}", RESTORE)
    is_outbound = case.config.role == CONTROL_PLANE
    packets = "connections made here" if is_outbound else f"packets from {case.config.interface}"
    return ok(f"{packets} pass the translations")


def check_masquerade(case: Case) -> Finding:
    if missing := _missing(case, "masquerade"):
        return broken(f"replies have no way back; missing: {first_of(missing)}", RESTORE)
    return ok(
        "relayed connections are masqueraded"
        if case.config.role == GATEWAY
        else f"on {case.config.interface}"
    )


def check_filters(case: Case) -> Finding:
    if missing := _missing(case, "filter"):
        return broken(f"missing: {first_of(missing)}", RESTORE)
    frame = roles.frame(case.config)
    duties = (
        (frame.path_mtu, f"TCP is clamped to MTU {frame.path_mtu}"),
        (frame.guarded, "unused access addresses are dropped"),
        (frame.sealed, "nodes cannot connect to this pod"),
    )
    return ok(", ".join(duty for applies, duty in duties if applies))


def check_foreign_rules(case: Case) -> Finding:
    if case.rules.surplus:
        return broken(f"somebody has added to our rules: {first_of(case.rules.surplus)}", RESTORE)
    config = case.config
    survey = Survey(roles.frame(config), case.sync.backend.name)
    doubts = []
    for outcome, key, to in case.translations[:_MOST_SURVEYED]:
        dialled = Destination(key.address, key.port or outcome.wish.port or config.default_port)
        for obstacle in survey.obstacles(dialled, to, is_forwarded=config.role == GATEWAY):
            verb = "drop" if obstacle.drops else "take"
            effect = f"connections to {dialled}" + ("" if obstacle.drops else " before our rule")
            remedy = "Delete or narrow that rule. Find the program that wrote it, or it may come back."
            if obstacle.is_certain:
                return broken(f"another program's rule {verb}s {effect}: {obstacle.rule}", remedy)
            doubts.append(warning(f"another program's rule may {verb} {effect}: {obstacle.rule}", remedy))
    if doubts:
        return doubts[0]
    if others := choice.holders(case.sync.other_backends):
        return warning(f"{' and '.join(others)} holds rules of ours too", RESTORE)
    return ok("none gets there first") if case.translations else skipped("there is no connection to follow")
