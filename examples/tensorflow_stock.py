"""Resolve a TPU with TensorFlow's own resolver, through TPU_API_DISCOVERY_URL. Give NAME ZONE PROJECT."""

import sys

import tensorflow as tf
from google.auth.credentials import AnonymousCredentials

name, zone, project = sys.argv[1:]
# With the default credentials, TensorFlow would send the job's Google token to the service.
resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
    name, zone, project, credentials=AnonymousCredentials()
)
print(resolver.master())
print(resolver.cluster_spec().as_dict())
