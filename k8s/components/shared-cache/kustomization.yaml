# One Hub cache for all pods, so that the weights are downloaded once. Without it, each new pod downloads them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
        value: {name: model-cache, persistentVolumeClaim: {claimName: qwen2vl-models}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value: {name: model-cache, persistentVolumeClaim: {claimName: qwen2vl-models}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0
        value: {name: model-cache, persistentVolumeClaim: {claimName: qwen2vl-models}}
