# Qwen2-VL-72B. A replica is two pods with four GPUs each.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: qwen2vl
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/shared-cache
images:
  - {name: qwen2vl-serve, newName: registry.example.com/qwen2vl-serve, newTag: 0.1.0}
patches:
  - path: serve.yaml
  - target: {kind: RayService}
    patch: |
      - op: replace  # the model's pods
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests: {cpu: "12", memory: 96Gi}
          limits: {nvidia.com/gpu: "4", memory: 96Gi}
      - op: add  # Serve watches only the scheduler's pod, so a pod that holds only shards drains that one too.
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/lifecycle
        value:
          preStop:
            exec:
              command: [timeout, "15", python, -m, deployments.cluster.drain]
# KubeRay starts a second cluster only if a pod's spec changes, so the head gets a copy of the Serve config.
replacements:
  - source: {kind: RayService, fieldPath: spec.serveConfigV2}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.rayClusterConfig.headGroupSpec.template.metadata.annotations.qwen2vl/serve-config]
