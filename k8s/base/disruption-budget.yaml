apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: qwen2vl-ingress
spec:
  minAvailable: 1  # the other forms need an owner with a scale subresource, which a RayCluster lacks
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: ingress}
