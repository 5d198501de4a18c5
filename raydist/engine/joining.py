"""Sets up a worker's devices, and joins it to the others."""

import os
import socket

import tensorflow as tf

from raydist import checks
from raydist.engine import tf_private
from raydist.engine.replicas import Replicas
from raydist.engine.ring import Ring
from raydist.engine.static import Cores
from raydist.errors import ClusterError, ConfigError
from raydist.messages import Seat


def join(seat: Seat, listener: socket.socket | None = None) -> Replicas:
    """It must come before any other use of TensorFlow in the process."""
    if len(set(seat.addresses)) < len(seat.addresses):
        raise ConfigError(
            f"Workers would share a device: their addresses are {checks.listed(seat.addresses)}. "
            "Give each node an address of its own, with `ray start --node-ip-address`."
        )
    # CUDA reads this when it is first used, which is below.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus)
    tf.config.threading.set_intra_op_parallelism_threads(seat.threads)
    tf.config.threading.set_inter_op_parallelism_threads(max(min(seat.threads, 2), seat.devices))
    if listener and not seat.ring:
        listener.close()
    if seat.accelerator == "TPU":
        return Cores(_tpu_strategy())
    for name in ("TF_GRPC_WORKER_CACHE_QUEUES", "TF_GRPC_WORKER_CACHE_THREADS"):
        os.environ.setdefault(name, str(min(seat.threads, 8)))
    (_use_gpus if seat.accelerator == "GPU" else _use_cpus)(seat)
    ring = Ring(seat, listener) if seat.ring and listener else None
    # A lone worker has no peers, so it opens no port.
    cluster = {"worker": list(seat.addresses)} if len(seat.addresses) > 1 else {}
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster),
        task_type="worker",
        task_id=seat.rank,
        num_accelerators={"GPU": len(seat.gpus)},
        rpc_layer="grpc",
    )
    options = tf.distribute.experimental.CommunicationOptions(
        implementation="NCCL" if seat.gpus else "AUTO"
    )
    with tf_private.tuned_strategy("GPU" if seat.gpus else "CPU", seat.devices):
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    tf_private.stop_broadcasting(strategy)
    return Cores(strategy) if seat.accelerator == "STATIC" else Replicas(strategy, seat.rank, ring)


def _use_cpus(seat: Seat) -> None:
    tf.config.set_visible_devices([], "GPU")
    if seat.devices > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * seat.devices
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )


def _use_gpus(seat: Seat) -> None:
    found = tf.config.list_physical_devices("GPU")
    if len(found) != seat.devices:
        raise ClusterError(
            f"Ray gave this worker the GPUs {list(seat.gpus)}, but TensorFlow sees {len(found)} "
            f"there. Check the driver with nvidia-smi on {socket.gethostname()}, and install "
            "TensorFlow's CUDA libraries: pip install 'tensorflow[and-cuda]'."
        )
    for gpu in found:
        tf.config.experimental.set_memory_growth(gpu, True)


def _tpu_strategy() -> tf.distribute.Strategy:
    if not tf.config.list_logical_devices("TPU"):
        raise ClusterError(
            f"Ray gave this worker a TPU, but TensorFlow sees none on {socket.gethostname()}. "
            "Install the build of TensorFlow for TPUs there, and check that no other process "
            "holds the TPU."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)
