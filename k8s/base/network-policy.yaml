# Whoever can use Ray's ports can run code in the cluster. Outgoing traffic is left open, for the Hub and image URLs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen2vl-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: qwen2vl}
  policyTypes: [Ingress]
  ingress:
    # Every port, since Ray's workers, NCCL and the token relay choose theirs at random.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: qwen2vl}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen2vl-operator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: head}
  policyTypes: [Ingress]
  ingress:
    # KubeRay submits the Serve config to the dashboard's port, and reads the status there.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay-system}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qwen2vl-api
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: ingress}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
