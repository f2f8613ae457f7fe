#!/usr/bin/env python3
"""Has other projects' libraries judge what Counterfoil says. Usage: judge.py KIND < JSON; exits 1 with the fault."""

import json
import sys
import tomllib
from typing import Any

from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from standardwebhooks import Webhook


def answers(given: Any) -> Any:
    """Checks an OpenAPI `document`, and each of the `answers` against it: [path, method, status, body]."""
    document = given["document"]
    validate(document)
    for path, method, status, body in given["answers"]:
        responses = document["paths"][path][method]["responses"]
        refusal = document["components"]["responses"]["Error"]
        schema = responses.get(str(status), refusal)["content"]["application/json"]["schema"]
        Draft202012Validator({**schema, "components": document["components"]}).validate(body)
    return len(given["answers"])


def configs(given: Any) -> Any:
    """Whether the JSON `schema` takes each of the TOML `configs`."""
    Draft202012Validator.check_schema(given["schema"])
    validator = Draft202012Validator(given["schema"])
    parsed = [json.loads(json.dumps(tomllib.loads(text), default=str)) for text in given["configs"]]
    return [next((error.message for error in validator.iter_errors(config)), None) for config in parsed]


def metrics(given: Any) -> Any:
    """Each sample of a scrape, as [name, labels, value]."""
    return [sample[:3] for family in text_string_to_metric_families(given) for sample in family.samples]


def webhooks(given: Any) -> Any:
    """The payload of each of the `messages`, [headers, body], once its signature has been checked with `secret`."""
    return [Webhook(given["secret"]).verify(body, headers) for headers, body in given["messages"]]


if __name__ == "__main__":
    judge = {"answers": answers, "configs": configs, "metrics": metrics, "webhooks": webhooks}[sys.argv[1]]
    json.dump(judge(json.load(sys.stdin)), sys.stdout)
