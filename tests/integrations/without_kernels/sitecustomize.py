"""Lets each process of an engine import PyPI's torchvision beside the CPU build of torch.

Its compiled operators do not load there, and no test calls one.
"""

import sys
import types

NAME = "torchvision._meta_registrations"
sys.modules[NAME] = types.ModuleType(NAME)
