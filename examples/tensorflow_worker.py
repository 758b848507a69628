"""Serve as the task that TF_CONFIG names, until stopped. Run it on every worker."""

import tensorflow as tf

config = tf.distribute.cluster_resolver.TFConfigClusterResolver()
server = tf.distribute.Server(config.cluster_spec(), job_name=config.task_type, task_index=config.task_id)
print(f"serving as {config.task_type} {config.task_id}", flush=True)
server.join()
