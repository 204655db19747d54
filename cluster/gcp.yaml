# Replace PROJECT_ID, SUBNETWORK, HEAD_ACCOUNT, WORKER_ACCOUNT, BOOT_IMAGE, REGISTRY and
# REGISTRY_HOST, and run `ray up cluster/gcp.yaml` from inside the VPC. See docs/clusters.md.
cluster_name: univ-ray

provider:
  type: gcp
  project_id: PROJECT_ID
  region: us-central1
  availability_zone: us-central1-a
  use_internal_ips: true
auth:
  ssh_user: ubuntu

available_node_types:
  # With no CPUs on offer, the head runs only drivers.
  head:
    resources: {CPU: 0}
    min_workers: 0
    max_workers: 0
    node_config:
      machineType: n2-standard-4
      networkInterfaces:  # with no accessConfigs, so no public address
        - subnetwork: SUBNETWORK
      serviceAccounts:
        - {email: HEAD_ACCOUNT, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: {diskSizeGb: 100, sourceImage: BOOT_IMAGE}
  gpu:
    resources: {CPU: 16, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      machineType: g2-standard-16
      networkInterfaces:  # with no accessConfigs, so no public address
        - subnetwork: SUBNETWORK
      serviceAccounts:
        - {email: WORKER_ACCOUNT, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: BOOT_IMAGE
            # G2 does not take pd-standard, the API's default. The zone is availability_zone.
            diskType: zones/us-central1-a/diskTypes/pd-balanced
      scheduling: {preemptible: true, onHostMaintenance: TERMINATE}
  cpu:
    resources: {CPU: 16}
    min_workers: 0
    max_workers: 4
    node_config:
      machineType: n2-highcpu-16
      networkInterfaces:  # with no accessConfigs, so no public address
        - subnetwork: SUBNETWORK
      serviceAccounts:
        - {email: WORKER_ACCOUNT, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams: {diskSizeGb: 100, sourceImage: BOOT_IMAGE}
      scheduling: {preemptible: true, onHostMaintenance: TERMINATE}

max_workers: 12
idle_timeout_minutes: 5
head_node_type: head

docker:
  image: REGISTRY/univ-ray:latest
  container_name: univ-ray
  run_options: [--ulimit nofile=65536:65536, --env NVIDIA_VISIBLE_DEVICES=all]

# Made by `ray get-auth-token --generate`, on your machine.
file_mounts:
  /root/.ray/auth_token: ~/.ray/auth_token

initialization_commands:
  - gcloud auth configure-docker --quiet REGISTRY_HOST
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    cd /opt/univ-ray && RAY_AUTH_MODE=token ray start --head --port=6379
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
