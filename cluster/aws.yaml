# Replace AMI_ID, HEAD_PROFILE, WORKER_PROFILE, SUBNET_ID, SECURITY_GROUP_ID and REGISTRY, and run
# `ray up cluster/aws.yaml` from inside the VPC. See docs/clusters.md.
cluster_name: univ-ray

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

available_node_types:
  # With no CPUs on offer, the head runs only drivers.
  head:
    resources: {CPU: 0}
    min_workers: 0
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: AMI_ID
      IamInstanceProfile: {Name: HEAD_PROFILE}
      MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 2}
      NetworkInterfaces:
        - {DeviceIndex: 0, SubnetId: SUBNET_ID, Groups: [SECURITY_GROUP_ID], AssociatePublicIpAddress: false}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100, VolumeType: gp3, Encrypted: true}}
  gpu:
    resources: {CPU: 16, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g5.4xlarge
      ImageId: AMI_ID
      IamInstanceProfile: {Name: WORKER_PROFILE}
      MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 2}
      NetworkInterfaces:
        - {DeviceIndex: 0, SubnetId: SUBNET_ID, Groups: [SECURITY_GROUP_ID], AssociatePublicIpAddress: false}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
      InstanceMarketOptions: {MarketType: spot}
  cpu:
    resources: {CPU: 16}
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: AMI_ID
      IamInstanceProfile: {Name: WORKER_PROFILE}
      MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 2}
      NetworkInterfaces:
        - {DeviceIndex: 0, SubnetId: SUBNET_ID, Groups: [SECURITY_GROUP_ID], AssociatePublicIpAddress: false}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 100, VolumeType: gp3, Encrypted: true}}
      InstanceMarketOptions: {MarketType: spot}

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
  - aws ecr get-login-password | docker login --username AWS --password-stdin REGISTRY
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
