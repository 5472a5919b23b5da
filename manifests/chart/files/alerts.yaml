apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kubeletdnat
spec:
  groups:
    - name: kubeletdnat
      # With the scrape interval, this lets a total outage page within three minutes.
      interval: 15s
      rules:
        - alert: KubeletDNATDown
          expr: up{job="kubeletdnat"} == 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: kubeletdnat does not answer scrapes.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: Rules in the kernel keep working, but may not follow the Nodes.
            runbook_url: docs/alerts.md#kubeletdnatdown
        - alert: KubeletDNATTunnelDown
          expr: kubeletdnat_vpn_interface_up == 0
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: The VPN interface is missing or down.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: No kubelet can be reached through it.
            runbook_url: docs/alerts.md#kubeletdnattunneldown
        - alert: KubeletDNATPathDown
          # It is 0 from the start, and a new pod may have to wait for its API server and a gateway.
          expr: kubeletdnat_path_up == 0 unless time() - process_start_time_seconds < 120
          for: 1m
          labels:
            severity: critical
          annotations:
            summary: No node answers the probe.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: The tunnel or its far end is down.
            runbook_url: docs/alerts.md#kubeletdnatpathdown
        - alert: KubeletDNATSocketFailing
          expr: >-
            kubeletdnat_egress_up == 0
            or sum without (target, result) (rate(kubeletdnat_egress_dials_total{result="too-many"}[2m])) > 0
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: The egress socket does not answer, or is full.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: Its API server's calls to the hosted cluster fail.
            runbook_url: docs/alerts.md#kubeletdnatsocketfailing
        - alert: KubeletDNATNodesUnreachable
          expr: kubeletdnat_nodes_unreachable > 0
          for: 15m
          labels:
            severity: critical
          annotations:
            summary: The probe cannot reach some kubelets.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: {{ $value }} Ready nodes give {{ $labels.reason }}.
            runbook_url: docs/alerts.md#kubeletdnatnodesunreachable
        - alert: KubeletDNATServicesUnreachable
          # A Service with nothing behind it is the hosted cluster's own affair.
          expr: kubeletdnat_services_unreachable{reason!="no-backend"} > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: The probe cannot reach some webhooks or aggregated APIs.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: {{ $value }} Services give {{ $labels.reason }}.
            runbook_url: docs/alerts.md#kubeletdnatservicesunreachable
        - alert: KubeletDNATNodesNotProgrammed
          expr: kubeletdnat_nodes{state!="programmed"} > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Some nodes get less than they should.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: {{ $value }} nodes are {{ $labels.state }}.
            runbook_url: docs/alerts.md#kubeletdnatnodesnotprogrammed
        - alert: KubeletDNATApiSilent
          expr: time() - kubeletdnat_last_api_contact_timestamp_seconds > 300
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: The API server does not answer kubeletdnat.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: New and changed nodes get no rules.
            runbook_url: docs/alerts.md#kubeletdnatapisilent
        - alert: KubeletDNATStepFailing
          expr: rate(kubeletdnat_failures_total{step!~"list|watch"}[5m]) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: A step keeps failing.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: The step is {{ $labels.step }}.
            runbook_url: docs/alerts.md#kubeletdnatstepfailing
        - alert: KubeletDNATSyncStale
          expr: time() - kubeletdnat_last_sync_timestamp_seconds > 900
          for: 15m
          labels:
            severity: critical
          annotations:
            summary: The kernel is not known to be right.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: No round has ended without a failing step for a long time.
            runbook_url: docs/alerts.md#kubeletdnatsyncstale
        - alert: KubeletDNATRouteRefused
          expr: kubeletdnat_routes_refused > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: A route is left out.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: It would capture something that the pod needs.
            runbook_url: docs/alerts.md#kubeletdnatrouterefused
        - alert: KubeletDNATDrift
          expr: increase(kubeletdnat_drift_repairs_total[15m]) > 5
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Something keeps undoing kubeletdnat's work.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: It has to repair {{ $labels.step }} again and again.
            runbook_url: docs/alerts.md#kubeletdnatdrift
        - alert: KubeletDNATMeshIsolated
          expr: >-
            kubeletdnat_peers{handshake="fresh"} == 0
            and ignoring (handshake) sum without (handshake) (kubeletdnat_peers) > 0
            unless ignoring (handshake, state) kubeletdnat_gateways > 0
            unless ignoring (handshake, backend, role) kubeletdnat_backend_info{role="gateway"}
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: No WireGuard peer answers.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: This member has peers, and no recent handshake with any.
            runbook_url: docs/alerts.md#kubeletdnatmeshisolated
        - alert: KubeletDNATNoReplica
          expr: >-
            kubeletdnat_peers{handshake="fresh"} == 0
            and ignoring (handshake) sum without (handshake) (kubeletdnat_peers) > 0
            and ignoring (handshake, backend, role) kubeletdnat_backend_info{role="gateway"}
          for: 10m
          labels:
            severity: critical
          annotations:
            summary: No replica answers this gateway.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: It knows of replicas, and has no recent handshake with any.
            runbook_url: docs/alerts.md#kubeletdnatnoreplica
        - alert: KubeletDNATNoGateway
          expr: kubeletdnat_gateway_unreached == 1
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: No gateway answers this replica.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: Kubelets and webhooks behind the gateways are cut off.
            runbook_url: docs/alerts.md#kubeletdnatnogateway
        - alert: KubeletDNATGatewaySilent
          # Longer than the Lease of a gateway that was killed outlives it.
          expr: >-
            (kubeletdnat_gateway_up == 0 or kubeletdnat_gateway_failing == 1)
            unless ignoring (gateway, holder) kubeletdnat_gateway_unreached == 1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: A gateway does not answer.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: {{ $labels.holder }} is silent or misses a node, so it cannot take over.
            runbook_url: docs/alerts.md#kubeletdnatgatewaysilent
        - alert: KubeletDNATGatewayFlapping
          expr: increase(kubeletdnat_gateway_failovers_total[30m]) > 3
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: A replica keeps failing over.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: Each failover can fail the calls that are under way.
            runbook_url: docs/alerts.md#kubeletdnatgatewayflapping
        - alert: KubeletDNATWebhookBlocksGateways
          expr: kubeletdnat_blocking_webhooks{match="certain"} > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: A webhook could keep new gateways from starting.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: If all gateways are lost at once, none can be replaced.
            runbook_url: docs/alerts.md#kubeletdnatwebhookblocksgateways
        - alert: KubeletDNATRouterDown
          # A router whose pod is gone has no series, so those of the last hour count.
          expr: >-
            max_over_time(up{job="kubeletdnat",part="router"}[1h])
            unless on (namespace) up{job="kubeletdnat",part="router"} == 1
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: No router answers scrapes.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: No tenant's gateway can find a new replica, or a lost one.
            runbook_url: docs/alerts.md#kubeletdnatrouterdown
        - alert: KubeletDNATRouterLacksKeys
          expr: kubeletdnat_router_pods{state=~"no-answer|key-taken"} > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The router cannot lead gateways to some replicas.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: {{ $value }} pods give {{ $labels.state }}.
            runbook_url: docs/alerts.md#kubeletdnatrouterlackskeys
        - alert: KubeletDNATRouterDropsHandshakes
          expr: rate(kubeletdnat_router_handshakes_total{result=~"shed|failed"}[5m]) > 0
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: The router is flooded, or cannot route.
            description: >-
              {{ $labels.namespace }}/{{ $labels.pod }}: Handshakes keep ending as {{ $labels.result }}.
            runbook_url: docs/alerts.md#kubeletdnatrouterdropshandshakes
