# A batch job on four GPUs. docs/batch.md says what to change.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qwen2vl
resources:
  - ray-job.yaml
  - network-policy.yaml
images:
  - {name: qwen2vl-serve, newName: registry.example.com/qwen2vl-serve, newTag: 0.1.0}
