"""The base of the models that requests are read into."""

from pydantic import BaseModel, model_validator


class RequestModel(BaseModel):
    """`null` means the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields
