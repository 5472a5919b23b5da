{{/*
Checks of one value. Each takes its text, and prints nothing if it is bad.

An address is printed as its family and its bits, and a network as the bits of its prefix: 10.0.0.0/7 is "40000101".
So one network holds another if its text begins the other's.
*/}}

{{- define "kubeletdnat.check.address" -}}
{{- $octet := `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)` }}
{{- $halves := list }}
{{- range splitList "::" . }}
  {{- $bits := "" }}
  {{- range ternary (list) (splitList ":" .) (eq . "") }}
    {{- if regexMatch `^[[:xdigit:]]{1,4}$` . }}
      {{- $bits = printf "%s%016b" $bits (print "0x" . | int) }}
    {{- else if regexMatch (printf `^(%s\.){3}%s$` $octet $octet) . }}
      {{- range splitList "." . }}{{ $bits = printf "%s%08b" $bits (atoi .) }}{{ end }}
    {{- else }}
      {{- $bits = "?" }}
    {{- end }}
  {{- end }}
  {{- $halves = append $halves $bits }}
{{- end }}
{{- $missing := sub 128 (join "" $halves | len) | int }}
{{- $bits := join (and (eq (len $halves) 2) (gt $missing 0) | ternary (repeat (max $missing 0 | int) "0") "?") $halves }}
{{- if not (contains ":" .) }}
  {{- regexFind `^4[01]{32}$` (print "4" $bits) }}
{{- else if not (or (regexMatch `\..*:` .) (regexMatch `^0{80}1{16}` $bits)) }}
  {{- regexFind `^6[01]{128}$` (print "6" $bits) }}
{{- end }}
{{- end }}

{{- define "kubeletdnat.check.cidr" -}}
{{- if regexMatch `^[^/]+/\d{1,3}$` . }}
  {{- $address := splitList "/" . | first | include "kubeletdnat.check.address" }}
  {{- $length := splitList "/" . | last | atoi | add1 | int }}
  {{- if le $length (len $address) }}{{ trunc $length $address }}{{ end }}
{{- end }}
{{- end }}

{{/* Prints the host of HOST, HOST:PORT, [HOST] or [HOST]:PORT. */}}
{{- define "kubeletdnat.check.host" -}}
{{- $form := `^(?:\[(.*)\]|([^:]*))(?::([^:\]]*))?$` }}
{{- $port := regexReplaceAll $form . "$3" }}
{{- if not (regexMatch $form .) }}
  {{- . }}
{{- else if or (and (not $port) (not (hasSuffix ":" .))) (and (regexMatch `^\d{1,5}$` $port) (lt 0 (atoi $port)) (lt (atoi $port) 65536)) }}
  {{- regexReplaceAll $form . "$1$2" }}
{{- end }}
{{- end }}

{{- define "kubeletdnat.check.destination" -}}
{{- include "kubeletdnat.check.host" . | include "kubeletdnat.check.address" }}
{{- end }}

{{- define "kubeletdnat.check.exemption" -}}
{{- $text := regexMatch `^:\d+$` . | ternary (print "0.0.0.0" .) . }}
{{- or (include "kubeletdnat.check.cidr" $text) (include "kubeletdnat.check.destination" $text) }}
{{- end }}

{{- define "kubeletdnat.check.endpoint" -}}
{{- $host := include "kubeletdnat.check.host" . | lower }}
{{- $label := `[a-z0-9]([-a-z0-9]*[a-z0-9])?` }}
{{- with include "kubeletdnat.check.address" $host }}
  {{- $isSpecial := include "kubeletdnat.special" . | splitList " " | list . | include "kubeletdnat.isWithin" }}
  {{- if not (or $isSpecial (regexMatch `^4(0+|1+)$` .)) }}{{ . }}{{ end }}
{{- else }}
  {{- if not (regexMatch `(^|\.)\d+$|^localhost\.?$` $host) }}{{ regexFind (printf `^(%s\.)*%s\.?$` $label $label) $host }}{{ end }}
{{- end }}
{{- end }}

{{/* Prints the network, a space and its transit network. */}}
{{- define "kubeletdnat.check.remap" -}}
{{- $parts := splitn "=" 2 . }}
{{- $network := trim $parts._0 | include "kubeletdnat.check.cidr" }}
{{- $transit := "" }}
{{- if contains "=" . }}
  {{- $transit = trim $parts._1 | include "kubeletdnat.check.cidr" }}
{{- else }}
  {{- range $private, $byte := include "kubeletdnat.privateRanges" . | fromYaml }}
    {{- if hasPrefix (include "kubeletdnat.check.cidr" $private) $network }}
      {{- $transit = printf "%s%08b%s" (trunc 1 $network) (int $byte) (substr 9 -1 $network) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $isGood := and $network (eq (len $network) (len $transit)) (hasPrefix (trunc 1 $network) $transit) }}
{{- range append (include "kubeletdnat.special" . | splitList " ") "400000000" }}
  {{- if or (include "kubeletdnat.overlap" (list . $network)) (include "kubeletdnat.overlap" (list . $transit)) }}
    {{- $isGood = false }}
  {{- end }}
{{- end }}
{{- if $isGood }}{{ $network }} {{ $transit }}{{ end }}
{{- end }}

{{/* Each with the first byte of its transit network. */}}
{{- define "kubeletdnat.privateRanges" -}}
{10.0.0.0/8: 250, 172.16.0.0/12: 251, 192.168.0.0/16: 252, 100.64.0.0/10: 253, "fd00::/8": 252}
{{- end }}

{{/* Takes a list of two networks, as bits. */}}
{{- define "kubeletdnat.overlap" -}}
{{- if or (hasPrefix (first .) (last .)) (hasPrefix (last .) (first .)) }}true{{ end }}
{{- end }}

{{/* Takes a list of a network, and a list of networks. */}}
{{- define "kubeletdnat.isWithin" -}}
{{- range last . }}{{ if hasPrefix . (first $) }}true{{ end }}{{ end }}
{{- end }}

{{/* Loopback, link-local and multicast: 127/8, 169.254/16, 224/4, ::/127, fe80::/10 and ff00::/8. */}}
{{- define "kubeletdnat.special" -}}
401111111 41010100111111110 41110 6{{ repeat 127 "0" }} 61111111010 611111111
{{- end }}

{{/* Prints the seconds. */}}
{{- define "kubeletdnat.check.duration" -}}
{{- $part := `(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)` }}
{{- $units := dict "ns" 1e-9 "us" 1e-6 "µs" 1e-6 "ms" 1e-3 "s" 1 "m" 60 "h" 3600 }}
{{- $seconds := 0.0 }}
{{- range regexFindAll $part . -1 }}
  {{- $seconds = regexReplaceAll $part . "$2" | get $units | mulf (regexReplaceAll $part . "$1") | addf $seconds }}
{{- end }}
{{- if and (regexMatch (printf "^(%s)+$" $part) .) (le $seconds 31536000.0) }}{{ $seconds }}{{ end }}
{{- end }}

{{- define "kubeletdnat.check.period" -}}
{{- if ge (include "kubeletdnat.check.duration" . | float64) 0.01 }}{{ . }}{{ end }}
{{- end }}

{{- define "kubeletdnat.check.interface" -}}
{{- regexFind `^\w[\w.-]{0,14}$` . }}
{{- end }}

{{- define "kubeletdnat.check.chain" -}}
{{- $reserved := `^((PRE|POST)ROUTING|(IN|OUT)PUT|FORWARD|ACCEPT|DROP|RETURN|QUEUE|REJECT|LOG|MARK|[DS]NAT|MASQUERADE|REDIRECT|KDNAT-.*)$` }}
{{- if not (regexMatch $reserved .) }}{{ regexFind `^\w[\w.-]{0,27}$` . }}{{ end }}
{{- end }}

{{- define "kubeletdnat.check.selector" -}}
{{- $name := `[[:alnum:]]([-\w.]{0,61}[[:alnum:]])?` }}
{{- $label := `[a-z0-9]([-a-z0-9]*[a-z0-9])?` }}
{{- $key := printf `(%s(\.%s)*/)?%s` $label $label $name }}
{{- $value := printf `\s*(%s)?\s*` $name }}
{{- $one := printf `\s*(!\s*%s|%s(\s*(==?|!=)%s|\s*[<>]\s*\d+|\s+(not)?in\s*\(%s(,%s)*\))?)\s*` $key $key $value $value $value }}
{{- regexFind (printf `^(\s+|%s(,%s)*)$` $one $one) . }}
{{- end }}
