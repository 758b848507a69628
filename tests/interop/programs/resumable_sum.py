"""A JAX job that resumes from a checkpoint, and uses nothing of tpu-discovery but its variables.

The argument is a folder that outlives the TPU. The job ends when `finish` appears there. After SIGTERM
on any worker, all of them exit with 0 at the end of the step.
"""

import os
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

folder = Path(sys.argv[1])
jax.distributed.initialize(
    num_processes=int(os.environ["TPU_DISCOVERY_PROCESS_COUNT"]),
    process_id=int(os.environ["TPU_DISCOVERY_PROCESS_ID"]),
    coordinator_bind_address=os.environ["JAX_COORDINATOR_ADDRESS"],
)
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
add_up = jax.pmap(lambda value: jax.lax.psum(value, "devices"), axis_name="devices")


def total(value):
    return add_up(jnp.full(1, value)).addressable_data(0).item()


checkpoint, first = folder / "step", jax.process_index() == 0
step = total(int(checkpoint.read_text()) if first and checkpoint.exists() else 0)
print(f"from step {step}")
while not (stopped := total(len(signals))) and not total(int((folder / "finish").exists())):
    step += 1
    if first:
        (folder / "new").write_text(str(step))
        (folder / "new").replace(checkpoint)
    print(f"step {step}: sum {total(jax.process_index() + 1)}")
    time.sleep(0.1)
print(f"saved step {step}" if stopped else "finished")
