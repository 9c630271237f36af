# Scales the replicas, not the gateway. Needs KEDA, and a Prometheus that scrapes kvgate.
# Change the namespace, the Deployment, Prometheus's address and the model.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
  namespace: llm
spec:
  scaleTargetRef:
    name: vllm
  # With no replica the gateway knows no model, and so sees no demand for it.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Scale down slowly: a replica takes minutes to start again, and stopping it loses its prefix cache.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: prometheus
      # Replicas = demand / threshold, rounded up.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Every gateway reports the whole fleet's demand, so a sum would count it once for each.
        query: max(avg_over_time(kvgate_replica_demand{model="Qwen/Qwen2.5-7B-Instruct"}[1m]))
        threshold: "0.7"
        # A missing series must leave the number of replicas as it is, and not be read as no demand.
        ignoreNullValues: "false"
