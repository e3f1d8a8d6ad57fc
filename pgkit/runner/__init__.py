"""`pgkit run`: start an unchanged program inside `replace_mpu()`."""
