# A cluster on EC2, with spot workers: a lost node costs only its running units.
#   ray get-auth-token --generate > /dev/null
#   ray up cluster/launcher-aws.yaml
#   ray dashboard cluster/launcher-aws.yaml
#   zephon-prep submit --address http://127.0.0.1:8265 -- build --job jobs/fineweb-edu.yaml --out s3://...
# Set the image, and an instance profile that may use your buckets.
cluster_name: zephon-prep
max_workers: 16
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-registry/zephon-prep:0.2.0
  container_name: zephon-prep
  run_options: [--ulimit nofile=65536:65536] # the hard limit for `ulimit -n` below

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # the head only plans and publishes
    node_config:
      InstanceType: m6i.large
      IamInstanceProfile: { Name: zephon-prep-head } # must also be allowed to start the workers
      BlockDeviceMappings: # the default root volume is too small for the image and Ray's logs
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 100, VolumeType: gp3 }
  workers:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: zephon-prep-workers }
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200, VolumeType: gp3 }

setup_commands: [] # the image contains all dependencies

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=200000000
