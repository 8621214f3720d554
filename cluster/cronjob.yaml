# The nightly re-index, in one pod: one day's new shards rarely need a cluster. To use a running one, set
# the command to `zephon-prep submit --address http://HEAD:8265 -- reindex ...` and add RAY_AUTH_TOKEN from its Secret.
# A plain CronJob, since KubeRay's RayCronJob is alpha and has no concurrency policy.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly-reindex
spec:
  schedule: "17 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid # overlapping runs are safe, but would do the same work twice
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: reindex
              image: zephon-prep:0.2.0
              command: [zephon-prep, reindex, "s3://my-bucket/datasets/crawl", --min-age, 30m, --workers, "4"]
              envFrom:
                - secretRef:
                    name: storage-credentials
              resources:
                requests: { cpu: "4", memory: 4Gi }
                limits: { memory: 4Gi }
