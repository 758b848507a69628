"""Connect to the TPU that the argument names, and double a number on each of its workers in turn."""

import sys

import tensorflow as tf

from tpu_discovery.tensorflow import TPUClusterResolver

resolver = TPUClusterResolver(sys.argv[1])
tf.config.experimental_connect_to_cluster(resolver)

value = tf.constant(1.0)
for task in range(resolver.cluster_spec().num_tasks("worker")):
    with tf.device(f"/job:worker/task:{task}/device:CPU:0"):
        value = value * 2
    print(value.device, value.numpy())
