# Every key of version 1, each away from its default. A later release must still open this file.
version: 1
backends:
  - http://10.0.0.5:8000
  - url: https://10.0.0.6:8000
    api_key: engine-key
    kv_tokens: 10432
    max_running: 64
discover: [dns://engines.internal:8000]
state_url: rediss://:password@store.internal:6379/1
state_namespace: staging
host: 0.0.0.0
port: 9000
policy: least_load
admission: strict
kv_tokens: 40000
max_running: 128
ttft_target: 1s
ttft_target_by_model:
  large-model: 5s
ttft_target_by_priority:
  low: 2m
token_gap_target: 80ms
fit_max_tokens: true
api_key: client-key
admin_key: admin-key
backend_api_key: common-key
tenants:
  - name: search
    api_keys: [search-key]
    priority: high
    share: 2.5
isolate_tenants: true
tls_cert: cert.pem
tls_key: key.pem
backend_ca: ca.pem
routes: [/v1/audio/transcriptions]
access_log: true
queue_size: 500
queue_bytes: 1GiB
max_body_size: 10MB
max_connections: 1000
queue_timeout: 10m
connect_timeout: 2s
first_byte_timeout: 1m
stall_timeout: 30s
client_timeout: 20s
shutdown_timeout: 5m
