"""Have verl's dozen processes fork from one interpreter, since imports are most of a small run."""

import re
import sys

import warm_start

_command = " ".join(sys.orig_argv[1:])
if _command.startswith("-m verl.trainer.main_ppo"):
    warm_start.start_server()
    warm_start.run_in_a_fork()
if re.match(r"\S+/default_worker\.py |-c from multiprocessing\.spawn ", _command):
    warm_start.run_in_a_fork()
