"""Keeps programs that were written against version 0.1 working. Nothing else imports this.

`modules` answers for the paths and names that have moved. `hooks` lets a subclass override the
former hooks, and gives it the former interfaces.
"""

from accel._compat import hooks, modules

modules.install()
hooks.install()
