"""With this folder on PYTHONPATH, a Ray worker gets the pretend device when Ray gives it a GPU.

So work that asks for "cuda" without having booked a GPU fails.
"""

import os
import sys

if any(word.endswith("default_worker.py") for word in sys.orig_argv[:3]):
    from ray._private import utils

    give_accelerators = utils.set_visible_accelerator_ids

    def give_and_install():
        before = give_accelerators()
        if os.environ.get("CUDA_VISIBLE_DEVICES") and "second_device" not in sys.modules:
            import ray.train.torch
            import second_device

            second_device.install()
            ray.train.torch.get_device = lambda: second_device.CUDA
        return before

    utils.set_visible_accelerator_ids = give_and_install
