"""The JSON Schema of a job file."""

import logging
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from refine_core.methods.registry import PIPELINE, all_methods, schema_class

logger = logging.getLogger(__name__)


class _ForYaml(GenerateJsonSchema):
    def float_schema(self, schema: Any) -> dict[str, Any]:
        """Under YAML 1.1, 1e-5 is text."""
        as_text = {"type": "string", "pattern": r"^[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"}
        return {"anyOf": [super().float_schema(schema), as_text]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _sign_of(method: str) -> str:
    return "stages" if method == PIPELINE else "method"


def job_schema() -> dict[str, Any]:
    """Rules that concern several keys are beyond it, and are left to `refine check`."""
    methods = all_methods(lambda fault: logger.warning(f"The schema lacks a method, as {fault}"))
    kinds = {name: schema_class(method) for name, method in methods.items()}
    references, shared = models_json_schema(
        [(kind, "validation") for kind in kinds.values()],
        ref_template="#/definitions/{model}",
        schema_generator=_ForYaml,
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Refine job",
        "type": "object",
        "anyOf": [{"required": ["method"]}, {"required": ["stages"]}],
        "properties": {"method": {"enum": [*methods], "description": "The training method."}},
        "allOf": [
            {
                "if": {"properties": {"method": {"const": name}}, "required": [_sign_of(name)]},
                "then": references[kind, "validation"],
            }
            for name, kind in kinds.items()
        ],
        "definitions": shared["$defs"],
    }
