# Apart from the overlays, so that deleting one leaves the Secrets in place.
apiVersion: v1
kind: Namespace
metadata:
  name: qwen2vl
  labels:
    pod-security.kubernetes.io/enforce: restricted
