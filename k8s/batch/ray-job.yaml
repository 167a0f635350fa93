apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: qwen2vl-batch
spec:
  # --max-replicas is the number of GPUs below. Without it, the job would use only those that are there as it starts.
  entrypoint: >-
    qwen2vl batch s3://my-bucket/pdfs s3://my-bucket/text
    --model-id Qwen/Qwen2-VL-7B-Instruct --device cuda --max-replicas 4 --max-render-processes 4 --json-output
    --prompt "Write out this page as Markdown." --body.max_tokens 4096
  backoffLimit: 3  # each retry gets a new cluster, and goes on from the rows that are written
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # for Ray's own ports. KubeRay makes the token.
    # The job's own process runs here. It reads the input once, and writes all the output.
    headGroupSpec:
      resources: {CPU: "0"}
      rayStartParams: {}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: qwen2vl-batch, app.kubernetes.io/component: head}
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          enableServiceLinks: false
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: qwen2vl-serve
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env: &variables
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: qwen2vl-hub-token, key: token, optional: true}
                - {name: HF_HOME, value: /models}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: &storage  # such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
                - secretRef: {name: qwen2vl-storage, optional: true}
              resources:
                requests: {cpu: "4", memory: 12Gi}
                limits: {memory: 12Gi}
              volumeMounts: &mounts
                - {name: model-cache, mountPath: /models}
                - {name: shared-mem, mountPath: /dev/shm}
          volumes: &volumes
            - name: model-cache
              emptyDir: {}
            - name: shared-mem
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: model  # each pod has one model replica, and on average one worker that renders pages
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "4294967296"  # 4 GiB. Ray's default would leave too little for a worker's budgets.
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: qwen2vl-batch, app.kubernetes.io/component: model}
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *non-root
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: qwen2vl-serve
                securityContext: *unprivileged
                env: *variables
                envFrom: *storage
                resources:
                  requests: {cpu: "7", memory: 28Gi}
                  limits: {nvidia.com/gpu: "1", memory: 28Gi}
                volumeMounts: *mounts
            volumes: *volumes
  # This pod hands the entrypoint to Ray, and its log is the job's.
  submitterPodTemplate:
    metadata:
      labels: {app.kubernetes.io/part-of: qwen2vl-batch, app.kubernetes.io/component: submitter}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *non-root
      containers:
        - name: submitter
          image: qwen2vl-serve
          securityContext: *unprivileged
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
