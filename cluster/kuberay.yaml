# Replace BUCKET, REGISTRY and the entrypoint, and run `kubectl apply -f cluster/kuberay.yaml`.
# It needs KubeRay 1.5.1 or newer. See docs/clusters.md.
apiVersion: v1
kind: ServiceAccount  # Bind it to a cloud role that may use the bucket.
metadata:
  name: univ-ray
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy  # Only the job's own pods and the operator may connect.
metadata:
  name: univ-ray
spec:
  podSelector:
    matchLabels: {app: univ-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: univ-ray}
    - from:
        - namespaceSelector: {}
          podSelector:  # The one label that its Helm and kustomize installs share.
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {protocol: TCP, port: 8265}  # It only submits and watches the job.
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: univ-ray
spec:
  entrypoint: python jobs/muldip.py --config configs/imagenet-resnet50.yaml --out s3://BUCKET/runs/a
  runtimeEnvYAML: |
    env_vars: {UNIV_RAY_DATA: "s3://BUCKET/data"}
  submissionMode: HTTPMode
  backoffLimit: 3  # A new cluster resumes from the bucket.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 3600  # The job's log goes with the cluster.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay makes the token, and keeps it in a Secret.
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app: univ-ray}
        spec:
          serviceAccountName: univ-ray
          containers:
            - name: ray
              image: REGISTRY/univ-ray:latest
              envFrom:
                - secretRef: {name: univ-ray-tracking, optional: true}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {app: univ-ray}
          spec:
            serviceAccountName: univ-ray
            containers:
              - name: ray
                image: REGISTRY/univ-ray:latest
                envFrom:
                  - secretRef: {name: univ-ray-tracking, optional: true}
                resources:
                  limits: {cpu: "14", memory: 56Gi, nvidia.com/gpu: "1"}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            labels: {app: univ-ray}
          spec:
            serviceAccountName: univ-ray
            containers:
              - name: ray
                image: REGISTRY/univ-ray:latest
                envFrom:
                  - secretRef: {name: univ-ray-tracking, optional: true}
                resources:
                  limits: {cpu: "14", memory: 28Gi}
