apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qwen2vl-models
spec:
  # storageClassName: nfs  # needed unless the default class offers ReadWriteMany, which block storage does not
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
