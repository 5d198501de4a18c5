# KubeRay: a CPU head, and GPU workers that come and go with the job. See docs/clusters.md.
# Build the image from deploy/Dockerfile, and give the head's service account the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydist-digits
spec:
  entrypoint: python /home/ray/jobs/digits.py --workers 2 --accelerator gpu --model-dir s3://BUCKET/digits
  shutdownAfterJobFinishes: true
  # A job that is started again goes on from its newest checkpoint.
  backoffLimit: 3
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: YOUR-REGISTRY/raydist:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: YOUR-REGISTRY/raydist:0.1.0
                resources:
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: 1}
