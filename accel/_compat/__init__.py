"""Keeps programs that were written against version 0.1 working. Nothing else imports this.

`modules` answers for the paths and names that have moved. `hooks` lets a subclass override the
former hooks, and gives it the former interfaces. It needs torch, so it is installed only when the
classes that it changes are imported.
"""

from accel._compat import modules

modules.install()
