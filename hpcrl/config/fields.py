"""The base class and value types of every config section."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _whole(value: Any) -> Any:
    """Researchers write 1e6 for a million."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Port = Annotated[int, Field(ge=1024, le=65535)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Reference = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]  # module:name


def is_reference(text: str | None) -> bool:
    return bool(text and re.fullmatch(r"[\w.]+:[\w.]+", text))


def is_script(source: str) -> bool:
    """Whether a policy is given as code, and not as the path of weights."""
    return source == "random" or is_reference(source)
