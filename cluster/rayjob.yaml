# One build on a cluster that KubeRay creates for it, scales with the work, and removes afterwards.
#   kubectl create secret generic storage-credentials --from-env-file=credentials.env
#   kubectl apply --filename cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fineweb-edu
spec:
  entrypoint: zephon-prep build --job /home/ray/jobs/fineweb-edu.yaml --out s3://my-bucket/datasets/fineweb-edu
  backoffLimit: 2 # a retry reuses every finished unit
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head only plans and publishes
      template:
        spec:
          containers:
            - name: head
              image: zephon-prep:0.2.0
              envFrom:
                - secretRef:
                    name: storage-credentials
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 16
        rayStartParams:
          object-store-memory: "200000000" # tasks store no data in it
        template:
          spec:
            containers:
              - name: worker
                image: zephon-prep:0.2.0
                envFrom:
                  - secretRef:
                      name: storage-credentials
                resources:
                  requests: { cpu: "8", memory: 16Gi, ephemeral-storage: 40Gi }
                  limits: { cpu: "8", memory: 16Gi }
