"""The ways in which configs spell a dtype or a truth value. It needs no torch."""

_SHORT_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "16": "float16",
    "half": "float16",
    "fp32": "float32",
    "32": "float32",
    "float": "float32",
}
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def dtype_spelled(value: object) -> str:
    """torch's own name for a dtype, or for any spelling of one."""
    name = str(value).strip().lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(name, name)
