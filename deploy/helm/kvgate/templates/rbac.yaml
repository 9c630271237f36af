apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvgate.metadata" . | nindent 2 }}
{{- if .Values.rbac.create }}
{{- /* The name includes the release's namespace, since two releases of one name may watch the same namespace. */}}
{{- $name := printf "%s.%s" (include "kvgate.name" .) .Release.Namespace }}
{{- range include "kvgate.watched" . | splitList " " | compact }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels:
    {{- include "kvgate.labels" $ | nindent 4 }}
rules:
  # Slices have generated names, so this cannot be narrowed to one Service.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels:
    {{- include "kvgate.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvgate.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
