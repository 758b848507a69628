"""Add up one number from each device of a TPU. Run it on every worker; the argument repeats the sum."""

import sys

import jax
import jax.numpy as jnp

import tpu_discovery.jax

tpu_discovery.jax.initialize()

add_up = jax.pmap(lambda value: jax.lax.psum(value, "devices"), axis_name="devices")
values = jnp.full(jax.local_device_count(), jax.process_index() + 1)
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1):
    total = add_up(values).addressable_data(0).item()
    print(f"process {jax.process_index()} of {jax.process_count()}: sum {total}", flush=True)
