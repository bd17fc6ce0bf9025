"""Run each file by itself, because mjlab's OpenGL and ManiSkill's Vulkan load libraries that clash."""

import os
import sys
from pathlib import Path

os.environ["WANDB_MODE"] = "disabled"  # mjlab imports wandb
# ManiSkill builds no scene without a Vulkan driver. `make test-simulators` installs one for the CPU here.
for driver in Path(sys.prefix).glob("vulkan/share/vulkan/icd.d/lvp_icd*.json"):
    os.environ.setdefault("VK_ICD_FILENAMES", str(driver))
