"""Every period and patience of failover, in seconds. Those that depend on each other are derived here."""

# A replica's checks of a gateway. After a miss it asks often, so that a verdict is both quick and sure:
# with a tenth of the checks lost, seven misses in a row come about once a month.
CHECK_PERIOD, QUICK_PERIOD = 0.25, 0.025
LATE, SILENT = 6.5 * QUICK_PERIOD, 18 * QUICK_PERIOD  # the first is passed as the seventh miss ends
# Streams wait so long, which keeps the promise of ten seconds.
GONE = 9.0
# A hung tool holds up a verdict, so the metrics count no answer that is older than this.
STALE_ANSWER = 5.0
# One that has never answered may still be looking for us.
FIRST_PERIOD, FIRST_LATE, FIRST_SILENT = 0.1, 0.8, 2.0
# Just short of the kernel's own retransmit.
LONGEST_ANSWER = 0.9
# Bytes that arrive are an answer too, if they are more than a gateway's search for us could send.
BYTES_PER_SECOND_OF_LIFE = 5000

# A silent gateway that has sent no byte for so long gets none from us. By the second it is searching for us,
# and has no use for its session, so we forget it while streams still wait.
STILL, USELESS_SESSION = 3 * CHECK_PERIOD, GONE / 3
# For one that has no session.
IDLE_COUNT_PERIOD = 12.0

# Trials of the way to a kubelet.
TRIAL_PERIOD, ATTEMPT_PERIOD, ATTEMPTS = 4 * CHECK_PERIOD, 0.2, 6
LONGEST_TRIAL_TRIP = LONGEST_ANSWER / 2

# How often a replica looks at the streams of a lane that it has left: if their gateway is well, and if not.
IDLE_CENSUS_PERIOD, CENSUS_PERIOD = 10.0, 1.0
# A move of allowed IPs from a gateway that works waits for a moment between two requests.
LONGEST_WAIT_FOR_QUIET, QUIET_CENSUS_PERIOD = 2.0, 0.01
# For the rules of another lane, and for each of them. Giving up resets streams, and a throttled pod is slow.
# A connect that waits sends its SYN again after 1 s and 3 s, so less would not serve it sooner.
RULES_PATIENCE, PATIENCE_PER_RULE = 2.0, 0.0002

# A gateway's search. It misses a replica whose checks have stopped, or else one that has not even sent the
# keepalive with which WireGuard answers a nudge.
LOOK_PERIOD, PATIENCE_WITH_CHECKS = 1.6 * CHECK_PERIOD, 4.8 * CHECK_PERIOD
NUDGE_PERIOD, PATIENCE = 2.5, 16.0
# A flow has as long to answer as the last one took, within these bounds. The first has the middle one.
SHORTEST_PAUSE, FIRST_PAUSE, LONGEST_FIRST_PAUSE = 0.04, 0.08, 1.0
# A NAT holds a port for each flow. And a busy WireGuard answers with a cookie, which we use 5 s later.
SLOW_PAUSE, LONGEST_PAUSE = 6.0, 9.5
# A lost replica's own flow costs no port, and a NAT may forget it after 30 s.
OWN_FLOW_PERIOD = 10.0
# By then the replica has reset its streams.
HOPEFUL = GONE + SLOW_PAUSE

# A leaving gateway. A replica that has just chosen it says so within a second.
SHORTEST_DRAIN = 1.5
# With nobody to take over, or with no way to tell the replicas.
FUTILE_DRAIN = 5.0
# Of --drain-timeout, for an evicted one's replacement. A disruption budget would bar the last node's drain.
SHARE_FOR_AN_HEIR = 0.2
