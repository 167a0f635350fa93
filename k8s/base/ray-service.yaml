apiVersion: ray.io/v1
kind: RayService
metadata:
  name: qwen2vl  # at most 47 characters
spec:
  upgradeStrategy:
    type: NewCluster
  # How long the old cluster's streams have to finish, once traffic has moved to the new one.
  rayClusterDeletionDelaySeconds: 300

  # Serve runs a proxy beside every replica, and KubeRay's Service selects every worker, whatever selector it is given.
  # A stream dies with its proxy, so the target port is a name, which only the ingress pods define.
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: qwen2vl
    spec:
      type: ClusterIP
      ports:
        - {name: serve, port: 8000, targetPort: serve}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # for Ray's own ports. KubeRay makes the token.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    # Only the model's pods offer Ray any CPUs, so a model replica's bundles can land nowhere else.
    headGroupSpec:
      resources: {CPU: "0"}
      rayStartParams: {}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: head}
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
            qwen2vl/restart: "0"  # change it to move to a new cluster, for example after changing a Secret
            # Each overlay copies its Serve config here, so that every change of it starts a new cluster. After a
            # failed update in place, Serve would neither heal nor scale the old replicas.
            qwen2vl/serve-config: ""
        spec:
          enableServiceLinks: false
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: qwen2vl-serve
              securityContext: *unprivileged
              # KubeRay runs this in the shell that then starts Ray. Many shared volumes ignore fsGroup, and only root
              # could change their owner. Compiled kernels go beside the model, so that later pods reuse them.
              args: &choose-cache
                - >-
                  mkdir -p "$HF_HOME/hub" && [ -w "$HF_HOME" ] && [ -w "$HF_HOME/hub" ] || {
                  echo '{"level": "WARNING", "message": "This pod cannot write to the model cache. It reads the models
                  that are there, or if there are none, downloads to its own disk."}' >&2;
                  compgen -G "$HF_HOME/hub/models--*" >/dev/null && export HF_HUB_CACHE="$HF_HOME/hub";
                  export HF_HOME="$HOME/models"; };
                  export XDG_CACHE_HOME="$HF_HOME/compiled" CUDA_CACHE_PATH="$HF_HOME/compiled/cuda"
              env:
                # Every pod has the key, so that the application has one wherever Ray builds it.
                - &api-key
                  name: API_KEY
                  valueFrom:
                    secretKeyRef: {name: qwen2vl-api-key, key: key}
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: qwen2vl-hub-token, key: token, optional: true}
                - &hub-cache {name: HF_HOME, value: /models}
                - &no-usage-reports {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Every process writes to the container's log and not to Ray's files. Ray's own add only their warnings.
                - &log-to-stderr {name: RAY_LOG_TO_STDERR, value: "1"}
                - &quiet-core {name: RAY_BACKEND_LOG_LEVEL, value: warning}
                - &quiet-agents {name: RAY_LOGGER_LEVEL, value: warning}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              # Ray's own check of the node. The API's /health is about the model, not about any one pod.
              readinessProbe: &node-is-ready
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 6
              livenessProbe: &node-is-alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 60
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              volumeMounts: &mounts
                - {name: model-cache, mountPath: /models}
                - {name: shared-mem, mountPath: /dev/shm}
          volumes: &volumes
            - name: model-cache
              emptyDir: {}
            - name: shared-mem  # for Ray's object store and NCCL. It may grow to the pod's memory limit.
              emptyDir: {medium: Memory}

    # The Serve config decides how many pods there are. KubeRay does not pass a change of minReplicas or maxReplicas
    # on to a running cluster, so maxReplicas is only a distant ceiling.
    workerGroupSpecs:
      - groupName: ingress
        minReplicas: 0
        maxReplicas: 100
        resources: {CPU: "0", ingress: "1"}  # an Ingress replica reserves this, and so has a pod to itself
        rayStartParams:
          object-store-memory: "1610612736"  # 1.5 GiB, for the third of max_held_bytes that is decoded pixels
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: ingress}
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *non-root
            terminationGracePeriodSeconds: 300
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: ingress}
            containers:
              - name: ray
                image: qwen2vl-serve
                securityContext: *unprivileged
                args: *choose-cache
                env: &worker-variables
                  - *api-key
                  - *hub-token
                  - *hub-cache
                  # Triton's own folder is not safe to share, so it stays in HOME and is filled from XDG_CACHE_HOME.
                  - {name: TRITON_CACHE_MANAGER, value: "triton.runtime.cache:RemoteCacheManager"}
                  - {name: TRITON_REMOTE_CACHE_BACKEND, value: "engine.kernels.triton.shared_cache:SharedFolder"}
                  - *no-usage-reports
                  - *log-to-stderr
                  - *quiet-core
                  - *quiet-agents
                  # On SIGTERM, time for a replacement to start and then for open requests to finish.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "280"}
                ports:
                  - {name: serve, containerPort: 8000}
                resources:  # docs/deployment.md adds up the budgets that this must cover
                  requests: {cpu: "4", memory: 20Gi}
                  limits: {memory: 20Gi}
                readinessProbe:  # fails until the proxy has a replica to call, and again once it drains
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
                livenessProbe: *node-is-alive
                volumeMounts: *mounts
            volumes: *volumes

      - groupName: model
        minReplicas: 0
        maxReplicas: 1000
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: qwen2vl, app.kubernetes.io/component: model}
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *non-root
            terminationGracePeriodSeconds: 300
            containers:
              - name: ray
                image: qwen2vl-serve
                securityContext: *unprivileged
                args: *choose-cache
                env: *worker-variables
                resources: {}  # from the overlay
                readinessProbe: *node-is-ready
                livenessProbe: *node-is-alive
                volumeMounts: *mounts
            volumes: *volumes
