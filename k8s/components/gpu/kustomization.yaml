# The model's pods may use GPU nodes, and share a node with neither the head nor an ingress.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations
        value:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/affinity
        value:
          podAntiAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/part-of: qwen2vl}
                  matchExpressions:
                    - {key: app.kubernetes.io/component, operator: In, values: [head, ingress]}
