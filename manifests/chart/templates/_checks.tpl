{{/* What the program would refuse at its start, a line for each problem. Takes a pod's `flags` and the `known` ones. */}}
{{- define "kubeletdnat.problems" -}}
{{- or (include "kubeletdnat.badValues" .) (include "kubeletdnat.conflicts" .flags) }}
{{- end }}

{{- define "kubeletdnat.badValues" -}}
{{- range $flag, $text := .flags }}
{{- with $takes := get $.known $flag }}
{{- range $takes.list | default false | ternary (regexSplit `\s*,\s*` (trim $text) -1) (list $text) }}
  {{- $words := $takes.words | default list }}
  {{- $wanted := compact (append $words $takes.is) }}
  {{- $isGood := has (lower .) (join " " $words | lower | splitList " " | compact) }}
  {{- if $takes.range }}
    {{- $least := first $takes.range | int }}
    {{- $most := last $takes.range | int }}
    {{- $wanted = append $wanted (printf "a whole number from %d to %d" $least $most) }}
    {{- $isGood = or $isGood (and (regexMatch `^\d{1,10}$` .) (le $least (atoi .)) (le (atoi .) $most)) }}
  {{- end }}
  {{- if not (or $isGood (and $takes.check (include (print "kubeletdnat.check." $takes.check) .))) }}
--{{ $flag }} {{ quote . }} is not {{ join " or " $wanted }}.
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Flags that are each valid, but not together. */}}
{{- define "kubeletdnat.conflicts" -}}
{{- $flags := . }}
{{- $isAgent := eq .role "node" }}

{{- /* For each flag, its networks as bits, with their text. */}}
{{- $networks := dict }}
{{- range $flag := list "node-access-network" "cluster-cidr" "member-network" "pod-cidr" "route" }}
  {{- $own := dict }}
  {{- range regexFindAll `[^,\s]+` (get $flags $flag) -1 }}{{ $_ := set $own (include "kubeletdnat.check.cidr" .) . }}{{ end }}
  {{- $_ := set $networks $flag $own }}
{{- end }}
{{- $access := get $networks "node-access-network" }}
{{- $pods := .wireguard | empty | ternary dict (get $networks "cluster-cidr") }}
{{- $hasIPv6 := contains ":" (print (values $access) (values $pods) .route (get . "remote-network")) }}

{{- range $flag := list "node-access-network" "member-network" "pod-cidr" }}
  {{- $families := dict }}
  {{- range $bits, $text := get $networks $flag }}
    {{- if hasKey $families (trunc 1 $bits) }}
--{{ $flag }} takes one network for each address family.
    {{- end }}
    {{- $_ := set $families (trunc 1 $bits) true }}
    {{- if or (eq (len $bits) 1) (include "kubeletdnat.special" . | splitList " " | list $bits | include "kubeletdnat.isWithin") }}
--{{ $flag }} {{ $text }} cannot be routed into a tunnel.
    {{- end }}
  {{- end }}
{{- end }}
{{- range $bits, $text := $access }}
  {{- if and (hasPrefix "4" $bits) (gt (add (len $bits) (get $flags "host-bits" | atoi)) 33) }}
--host-bits {{ get $flags "host-bits" }} does not fit {{ $text }}.
  {{- end }}
{{- end }}

{{- /* No two of these may overlap. Each has its `bits` and a `name`. */}}
{{- $routed := list }}
{{- range $bits, $text := $access }}
  {{- $routed = append $routed (dict "bits" $bits "name" (print "--node-access-network " $text) "isAccess" true) }}
{{- end }}
{{- if .wireguard }}
  {{- range $bits, $text := $pods }}{{ $routed = append $routed (dict "bits" $bits "name" (print "--cluster-cidr " $text)) }}{{ end }}
  {{- $members := dict "4" "198.19.0.0/16" "6" "fd6b:646e:6174::/64" }}
  {{- range $bits, $text := get $networks "member-network" }}{{ $_ := set $members (trunc 1 $bits) $text }}{{ end }}
  {{- $hasIPv4 := regexMatch `(?i)(^|[\s,\[])([\d.]+/|private)` (print (values $access) (values $pods) " " .route " " (get . "remote-network")) }}
  {{- range compact (list ($hasIPv4 | ternary (get $members "4") "") ($hasIPv6 | ternary (get $members "6") "")) }}
    {{- $routed = append $routed (dict "bits" (include "kubeletdnat.check.cidr" .) "name" (print "--member-network " .)) }}
    {{- if regexMatch `^[\d.]+/3[12]$|/12[78]$` . }}
--member-network {{ . }} is too small to hold a member.
    {{- end }}
  {{- end }}
  {{- with get . "endpoint" | include "kubeletdnat.check.destination" }}
    {{- $routed = append $routed (dict "bits" . "name" (print "--endpoint " $flags.endpoint)) }}
  {{- end }}
  {{- if and .endpoint (not $isAgent) }}
A gateway calls the replicas, and takes no --endpoint.
  {{- end }}
  {{- if and (get . "keep-local") $isAgent }}
--keep-local is for the control plane, not for agents.
  {{- end }}
  {{- range $bits, $text := get $networks "pod-cidr" }}
    {{- if not (include "kubeletdnat.isWithin" (list $bits (keys $pods))) }}
--pod-cidr {{ $text }} is outside --cluster-cidr.
    {{- end }}
  {{- end }}
  {{- if and $hasIPv6 (lt 0 (get . "mtu" | atoi)) (lt (get . "mtu" | atoi) 1280) }}
--mtu {{ .mtu }} is below 1280, the least that IPv6 allows.
  {{- end }}
{{- end }}
{{- range $number, $one := $routed }}
  {{- range slice $routed (add1 $number) }}
    {{- if include "kubeletdnat.overlap" (list $one.bits .bits) }}
{{ $one.name }} overlaps {{ .name }}.
    {{- end }}
  {{- end }}
{{- end }}
{{- with get . "remote-network" }}
  {{- include "kubeletdnat.remoteConflicts" (dict "given" . "routed" $routed "routes" $networks.route "pods" $pods "hasIPv6" $hasIPv6) }}
{{- end }}
{{- end }}

{{- define "kubeletdnat.remoteConflicts" -}}
{{- $remaps := list }}
{{- $named := list }}
{{- $wholeRanges := list }}
{{- $given := regexFindAll `[^,\s][^,]*` .given -1 }}
{{- $private := include "kubeletdnat.privateRanges" . | fromYaml | keys | sortAlpha }}
{{- range $number, $text := concat $given $private }}
{{- with include "kubeletdnat.check.remap" $text | splitList " " | compact }}
  {{- $remap := dict "text" $text "network" (first .) "transit" (last .) }}
  {{- $isMeant := lt $number (len $given) }}
  {{- if $isMeant }}
    {{- $named = append $named $remap.network }}
  {{- else }}
    {{- $wholeRanges = append $wholeRanges $remap.network }}
    {{- $hasAnotherWay := or (has $remap.network $named) (include "kubeletdnat.isWithin" (list $remap.network (keys $.pods))) }}
    {{- $isMeant = and (contains "private" (lower $.given)) (or $.hasIPv6 (not (contains ":" $text))) (not $hasAnotherWay) }}
  {{- end }}
  {{- if $isMeant }}{{ $remaps = append $remaps $remap }}{{ end }}
{{- end }}
{{- end }}

{{- range $one := $remaps }}
  {{- $taken := $.routed }}
  {{- range $bits, $text := $.routes }}{{ $taken = append $taken (dict "bits" $bits "name" (print "--route " $text)) }}{{ end }}
  {{- range $remaps }}
    {{- $taken = append $taken (dict "bits" .network "name" (print "--remote-network " .text)) }}
    {{- /* A narrower network may lie in a wider one's transit network, if both map it alike. */}}
    {{- if and (hasPrefix .transit $one.transit) (ne $one.network (print .network (trimPrefix .transit $one.transit))) }}
      {{- $taken = append $taken (dict "bits" .transit "name" (print "that of " .text)) }}
    {{- else if and (eq .network $one.network) (ne .transit $one.transit) }}
--remote-network {{ splitList "=" .text | first }} has two transit networks.
    {{- end }}
  {{- end }}
  {{- range $taken }}
    {{- if include "kubeletdnat.overlap" (list $one.transit .bits) }}
The transit network of {{ $one.text }} overlaps {{ .name }}. Give another, as in CIDR=CIDR.
    {{- end }}
  {{- end }}
  {{- range $.routed }}
    {{- /* A whole private range leaves room for narrower networks. */}}
    {{- $hasRoom := or .isAccess (and (has $one.network $wholeRanges) (gt (len .bits) (len $one.network))) }}
    {{- if and (not $hasRoom) (include "kubeletdnat.overlap" (list $one.network .bits)) }}
{{ .name }} overlaps --remote-network {{ $one.text }}. Take it out of remoteNetworks, here and in the sidecar.
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
