# The toy model inside the image, on CPUs. One node is enough, such as kind's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qwen2vl
resources:
  - ../../base
images:
  - {name: qwen2vl-serve, newName: qwen2vl-serve, newTag: 0.1.0-cpu}
patches:
  - path: serve.yaml
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/resources
        value:
          requests: {cpu: 250m, memory: 2Gi}
          limits: {memory: 6Gi}
      - op: add  # small requests, so that an update's second cluster fits on the same node
        path: /spec/rayClusterConfig/autoscalerOptions/resources
        value:
          requests: {cpu: 100m, memory: 256Mi}
          limits: {memory: 512Mi}
      - op: replace  # the ingress pods
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: 250m, memory: 1Gi}
          limits: {memory: 4Gi}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/object-store-memory
        value: "134217728"  # 128 MiB
      - op: replace  # the model's pods. Ray counts two CPUs in each, which is room for one replica.
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests: {cpu: 250m, memory: 1Gi}
          limits: {cpu: "2", memory: 4Gi}
  # With one ingress, the budget would forbid every drain.
  - patch: |
      $patch: delete
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata:
        name: qwen2vl-ingress
# KubeRay starts a second cluster only if a pod's spec changes, so the head gets a copy of the Serve config.
replacements:
  - source: {kind: RayService, fieldPath: spec.serveConfigV2}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig.headGroupSpec.template.metadata.annotations.qwen2vl/serve-config]
