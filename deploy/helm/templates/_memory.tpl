{{/* The pod's memory and huge pages, as docs/sizing.md explains them. */}}

{{/* A size, in bytes. */}}
{{- define "tierd.bytes" -}}
{{- $units := dict "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "K" 1000 "M" 1000000 "G" 1000000000 "T" 1000000000000 -}}
{{- mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[KMGT]i?" .)) | ceil | int64 -}}
{{- end -}}

{{/* Bytes, rounded up to a Kubernetes quantity. */}}
{{- define "tierd.quantity" -}}
{{- div (add . 1048575) 1048576 }}Mi
{{- end -}}

{{/* How many blocks of index.blockSize fit in RAM and on disk. */}}
{{- define "tierd.fittingBlocks" -}}
{{- $v := .Values -}}
{{- $bytes := add (include "tierd.bytes" $v.ram.size) (ternary (include "tierd.bytes" $v.disk.size) 0 $v.disk.enabled) -}}
{{- div $bytes (include "tierd.bytes" $v.index.blockSize) -}}
{{- end -}}

{{- define "tierd.maxBlocks" -}}
{{- .Values.index.maxBlocks | default (include "tierd.fittingBlocks" . | max 1000000 | min 1073741824) | int64 -}}
{{- end -}}

{{/* The most bytes that a clean stop writes beside the arena. A block takes at least 4Ki of RAM. */}}
{{- define "tierd.sealBytes" -}}
{{- $blocks := min (include "tierd.maxBlocks" .) (div (include "tierd.bytes" .Values.ram.size) 4096) -}}
{{- ternary (add (mul 64 $blocks) (mul 16 1048576)) 0 (ne .Values.ram.path "") -}}
{{- end -}}

{{/*
The memory limit, in bytes. The 150Mi, the 400 and the 50 are those of tierd/settings/memory.py. It always
counts the arena: any pod may be the one that allocates it, and some nodes charge huge pages too.
*/}}
{{- define "tierd.memoryLimit" -}}
{{- $v := .Values -}}
{{- $keys := or $v.encryption.existingSecret ($v.settings.encryption).key_file ($v.settings.encryption).old_key_files -}}
{{- $entry := add 400 (ternary 0 50 (empty $keys)) -}}
{{- $mapped := add (include "tierd.bytes" $v.ram.size) (mul $entry (include "tierd.maxBlocks" .)) -}}
{{- $pageTables := div $mapped 512 -}}
{{- $bytes := add $mapped $pageTables (mul 150 1048576) (include "tierd.sealBytes" .) (include "tierd.bytes" $v.resources.extraMemory) -}}
{{- if $v.gpu.enabled -}}
{{- $contexts := mul (sub $v.gpu.count 1) (include "tierd.bytes" $v.gpu.contextMemory) -}}
{{- $bytes = add $bytes (include "tierd.bytes" $v.gpu.hostMemory) $contexts -}}
{{- end -}}
{{- $bytes -}}
{{- end -}}

{{- define "tierd.millicores" -}}
{{- $text := toString . -}}
{{- mulf (trimSuffix "m" $text) (ternary 1 1000 (hasSuffix "m" $text)) -}}
{{- end -}}

{{/* The daemon's requests and limits, as JSON. */}}
{{- define "tierd.resources" -}}
{{- $v := .Values -}}
{{- $limit := include "tierd.memoryLimit" . -}}
{{- $requests := dict "cpu" $v.resources.cpu "memory" (include "tierd.quantity" $limit) -}}
{{- $limits := dict "memory" $requests.memory -}}
{{- with $v.resources.cpuLimit -}}
{{- $_ := set $limits "cpu" . -}}
{{- if lt (float64 (include "tierd.millicores" .)) (float64 (include "tierd.millicores" $v.resources.cpu)) -}}
{{- fail (printf "resources.cpuLimit is %v, below the request resources.cpu of %v: raise one or lower the other" . $v.resources.cpu) -}}
{{- end -}}
{{- end -}}
{{- with $v.ram.hugePages -}}
{{- /* A node's huge pages are not part of its allocatable memory, so they leave the request. */ -}}
{{- $page := include "tierd.bytes" . -}}
{{- $pages := 0 -}}
{{- $rest := $limit -}}
{{- range $file := list (include "tierd.bytes" $v.ram.size) (include "tierd.sealBytes" $) -}}
{{- $pages = add $pages (div (add $file $page -1) $page) -}}
{{- $rest = sub $rest $file -}}
{{- end -}}
{{- $_ := set $requests "memory" (include "tierd.quantity" $rest) -}}
{{- range list $requests $limits }}{{ $_ := set . (print "hugepages-" $v.ram.hugePages) (include "tierd.quantity" (mul $pages $page)) }}{{ end -}}
{{- end -}}
{{- toJson (dict "requests" $requests "limits" $limits) -}}
{{- end -}}
