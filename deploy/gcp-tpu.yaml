# Google Cloud: a CPU head, and a TPU host with 8 cores. See docs/clusters.md.
#
#   make wheel && ray up deploy/gcp-tpu.yaml && ray dashboard deploy/gcp-tpu.yaml
#   ray job submit --working-dir . -- python jobs/digits.py --accelerator tpu --workers 1 --model-dir gs://BUCKET/digits
#
# Check first that tensorflow-tpu 2.22 has been released: the newest that we found is 2.20.
cluster_name: raydist-tpu
max_workers: 4
idle_timeout_minutes: 5

# Let in only SSH from outside the network: TensorFlow's ports have no authentication.
provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: YOUR-PROJECT

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # It holds snapshots in memory, and trains nothing.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  tpu:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 112, TPU: 8}
    node_config:
      acceleratorType: v5litepod-8
      # Workers read the data, and the launcher gives only the head an account.
      serviceAccount:
        email: ray-autoscaler-sa-v1@YOUR-PROJECT.iam.gserviceaccount.com
        scope: [https://www.googleapis.com/auth/devstorage.read_only]
      runtimeVersion: v2-alpha-tpuv5-lite
      schedulingConfig: {preemptible: true}

# raydist is installed from the wheel that `make wheel` builds. The token is the one that
# `ray get-auth-token --generate` makes.
file_mounts:
  ~/wheels: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

# Every node gets the same Python and the same versions.
setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq python3-pip
  - python3 -m pip install --target ~/tools uv==0.13.15
  - test -d ~/venv || ~/tools/bin/uv venv --python 3.11 ~/venv
  - grep -q venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate; export RAY_AUTH_MODE=token' >> ~/.bashrc
  - >-
    ~/tools/bin/uv pip install --python ~/venv/bin/python --compile-bytecode --reinstall-package raydist
    'ray[data,default,train]==2.61.0' 'tensorflow==2.22.0' keras==3.16.0
    ~/wheels/raydist-0.1.0-py3-none-any.whl scikit-learn cryptography google-api-python-client
head_setup_commands: []
worker_setup_commands:
  - ~/tools/bin/uv pip uninstall --python ~/venv/bin/python tensorflow
  - ~/tools/bin/uv pip install --python ~/venv/bin/python --compile-bytecode tensorflow-tpu==2.22.0

# The dashboard runs any code that it is sent, so it listens on loopback. `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  - nohup raydist watch-spot gcp --address=$RAY_HEAD_IP:6379 > ~/watch-spot.log 2>&1 < /dev/null &
