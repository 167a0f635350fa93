# Whoever can use Ray's ports can run code in the cluster, so only the job's own pods and KubeRay may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen2vl-batch
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: qwen2vl-batch}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: qwen2vl-batch}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
