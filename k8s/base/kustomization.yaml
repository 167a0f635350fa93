# Not complete by itself: an overlay adds the Serve config.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ray-service.yaml
  - network-policy.yaml
  - disruption-budget.yaml
