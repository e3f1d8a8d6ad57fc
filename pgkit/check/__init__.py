"""`pgkit check`: compare a program with itself, run without model parallelism."""
