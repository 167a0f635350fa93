# The one-gpu overlay, with the vision encoder in pods of its own. Each of those has one GPU too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qwen2vl
resources:
  - ../one-gpu
patches:
  - path: serve.yaml
  - target: {kind: RayService}
    patch: |
      - op: copy  # the encoders' pods start as a copy of the model's
        from: /spec/rayClusterConfig/workerGroupSpecs/1
        path: /spec/rayClusterConfig/workerGroupSpecs/-
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/2/groupName
        value: encoder
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/2/template/metadata/labels/app.kubernetes.io~1component
        value: encoder
      - op: add  # they offer Ray no CPUs, so no shard can take their GPU
        path: /spec/rayClusterConfig/workerGroupSpecs/2/resources
        value: {CPU: "0", GPU: "1", encoder: "1"}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/2/template/spec/containers/0/resources
        value:
          requests: {cpu: "2", memory: 10Gi}
          limits: {nvidia.com/gpu: "1", memory: 10Gi}
# KubeRay starts a second cluster only if a pod's spec changes, so the head gets a copy of the Serve config.
replacements:
  - source: {kind: RayService, fieldPath: spec.serveConfigV2}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig.headGroupSpec.template.metadata.annotations.qwen2vl/serve-config]
