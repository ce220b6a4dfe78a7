"""Numbers and flags in the loose forms that the originals take."""

from typing import Any


def unwrap(value: Any) -> Any:
    """The Python numbers in a tensor or an array, or else the value itself."""
    return value.tolist() if hasattr(value, "tolist") else value


def read_truth(name: str, value: Any) -> bool:
    """Also takes None and integers. A string or a float is more likely a misplaced argument."""
    plain = unwrap(value)
    if plain is None or isinstance(plain, int):
        return bool(plain)
    raise TypeError(f"{name} is {value!r}; expected True or False")
