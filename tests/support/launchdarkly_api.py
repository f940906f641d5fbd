"""A fake of LaunchDarkly's REST API, whose bodies are validated with launchdarkly-api's models."""

import collections
import importlib

from aiohttp import web

from tests.support.server import LoopbackServer

TOKEN = "api-00000000-secret"
MODEL_IDS = {"OpenAI": ["gpt-5", "gpt-6-luna"], "Anthropic": ["claude-sonnet-5"]}
PAGE_SIZE = 2


def validate(model_name, body):
    model = getattr(importlib.import_module("launchdarkly_api.models"), model_name)
    model.from_dict(body)
    assert body.keys() <= {field.alias or name for name, field in model.model_fields.items()}
    return body


class FakeLaunchDarklyApi(LoopbackServer):
    """Serves the project `shop`, with the environment `production`.

    `script` holds responses for the next requests. `dropped_field` is discarded from a new
    variation's model, as the service discards unknown fields.
    """

    def __init__(self):
        self.configs = {}
        self.environments = {}
        self.requests = []
        self.script = collections.deque()
        self.dropped_field = None

    def get_environment_variables(self):
        return {"LAUNCHDARKLY_API_TOKEN": TOKEN, "LAUNCHDARKLY_API_URL": self.url}

    def add_config(self, key, name=None, **fields):
        metadata = {"description": "", "tags": [], "version": 1, "createdAt": 0, "updatedAt": 0}
        self.configs[key] = {
            "key": key,
            "name": name or key,
            "variations": [],
            **metadata,
            **fields,
        }
        self.environments[key] = {
            "enabled": True,
            "offVariation": 0,
            "fallthrough": {"variation": 0},
            "contextTargets": [],
            "rules": [],
            "targets": [],
            "lastModified": 0,
            "_version": 1,
            "trackEvents": False,
            "trackEventsFallthrough": False,
            "_environmentName": "Prod",
        }
        return self.configs[key]

    def add_variation(self, config_key, body):
        model = {k: v for k, v in body["model"].items() if k != self.dropped_field}
        variation = {**body, "model": model, "_id": body["key"], "createdAt": 0, "version": 1}
        self.configs[config_key]["variations"].append(variation)
        return variation

    def add_judge(self, key, metric_key):
        """Add a judge that serves one variation."""
        self.add_config(key, mode="judge", evaluationMetricKey=metric_key, isInverted=False)
        messages = [{"role": "system", "content": "Rate the response."}]
        model = {"model": {"modelName": "gpt-6-luna"}, "modelConfigKey": "OpenAI.gpt-6-luna"}
        self.add_variation(key, {"key": "first", "name": "First", "messages": messages, **model})
        self.serve(key, 1)

    def serve(self, key, index):
        """Index 0 is the disabled variation."""
        self.environments[key]["fallthrough"] = {"variation": index}

    def build_targeting(self, key):
        values = [{"_ldMeta": {"enabled": False}}]
        for variation in self.configs[key]["variations"]:
            model = dict(variation["model"])
            metadata = {"enabled": True, "variationKey": variation["key"]}
            values.append(
                {
                    "_ldMeta": {**metadata, "mode": self.configs[key]["mode"]},
                    "messages": variation["messages"],
                    "model": {"name": model.pop("modelName"), **model},
                    "provider": {"name": variation["modelConfigKey"].partition(".")[0]},
                }
            )
        return {
            "key": key,
            "name": key,
            "tags": [],
            "createdAt": 0,
            "_version": 1,
            "experiments": {"baselineIdx": 0, "items": []},
            "environments": {"production": self.environments[key]},
            "variations": [
                {"_id": str(index), "name": "", "description": "", "value": value}
                for index, value in enumerate(values)
            ],
        }

    async def handle(self, request):
        self.requests.append((request.method, request.path))
        if self.script:
            return self.script.popleft()
        if (token := request.headers["Authorization"]) != TOKEN:
            return web.json_response({"message": f"Invalid token {token}"}, status=401)
        assert request.headers["LD-API-Version"] == "20240415"
        path = request.path.removeprefix("/api/v2/projects/shop/ai-configs").split("/")[1:]
        match request.method, path:
            case "GET", []:
                offset = int(request.query["offset"])
                items = list(self.configs.values())[offset : offset + PAGE_SIZE]
                body = validate("AIConfigs", {"items": items, "totalCount": len(self.configs)})
            case "GET", ["model-configs"]:
                common = {"global": True, "tags": [], "version": 1, "isRestricted": False}
                body = [
                    validate(
                        "ModelConfig",
                        {"key": f"{name}.{id}", "id": id, "name": id, "provider": name, **common},
                    )
                    for name, ids in MODEL_IDS.items()
                    for id in ids
                ]
            case "POST", []:
                body = self.add_config(**validate("AIConfigPost", await request.json()))
            case "GET", [key] if key in self.configs:
                body = validate("AIConfig", self.configs[key])
            case "GET", [key, "targeting"]:
                body = validate("AIConfigTargeting", self.build_targeting(key))
            case "POST", [key, "variations"]:
                posted = validate("AIConfigVariationPost", await request.json())
                body = self.add_variation(key, posted)
            case "GET", [key, "variations", variation_key]:
                items = [v for v in self.configs[key]["variations"] if v["key"] == variation_key]
                body = validate("AIConfigVariationsResponse", {"items": items, "totalCount": 1})
            case _:
                return web.json_response({"message": "Not found"}, status=404)
        return web.json_response(body, status=201 if request.method == "POST" else 200)
