"""The config's `kubernetes` section. Only a run on Kubernetes reads it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from hpcrl.config.fields import Count, Port, Section, Size

_AS_TEXT = BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)
Quantity = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|k|[MGTP]|[KMGTP]i)?$"), _AS_TEXT]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


class PodConfig(Section):
    image: str | None = Field(None, pattern=r"^\S+$", description="It must have hpcrl and your env.")
    pull_secret: Name | None = Field(None, description="A Secret for the image's registry.")
    cpu: Quantity | None = Field(None, description="Cores that a pod requests, such as `2` or `500m`.")
    memory: Quantity | None = Field(None, description="A pod's request and limit, such as `8Gi`.")
    gpus: Count | None = Field(
        None, description="A pod's `nvidia.com/gpu`. Default: what the plan gives its processes."
    )
    node_selector: dict[str, str] | None = Field(None, description="Labels that its node must have.")
    tolerations: list[dict[str, JsonValue]] | None = Field(None, description="As in a pod's spec.")
    priority_class: Name | None = Field(None, description="Its `priorityClassName`.")
    env: dict[str, Annotated[str, _AS_TEXT]] | None = Field(None, description="Environment variables.")
    volumes: list[dict[str, JsonValue]] | None = Field(
        None, description="Volumes as in a pod's spec, each with its `mountPath`, `subPath` and `readOnly`."
    )

    @model_validator(mode="after")
    def _mounted(self) -> Self:
        if not all({"name", "mountPath"} < volume.keys() for volume in self.volumes or ()):
            raise ValueError(
                'each of volumes needs a name, a mountPath and a source, as in dict(name="data", '
                'mountPath="/data", persistentVolumeClaim=dict(claimName="datasets"))'
            )
        return self


_FOR_ROLE = "Any of the keys from `image` to `volumes`, for these pods alone."


class KubernetesConfig(PodConfig):
    volume_claim: Name | None = Field(None, description="A claim that all pods can write, for the run.")
    namespace: Name | None = Field(None, description="Default: that of the kubeconfig's context.")
    python: str = Field("python", description="The image's interpreter.")
    run_as_user: Count | None = Field(None, description="The pods' user id. Default: the image's.")
    run_as_group: Count | None = Field(None, description="Their group id. Default: the same number.")
    grace_seconds: Size = Field(120, description="Time that an evicted pod gets to save.")
    cleanup: Literal["workers", "all", "none"] = Field(
        "workers", description="Which pods to delete at the end. `workers` keeps the coordinator's log."
    )
    aggregator_port: Port = Field(22272, description="Where a group's first pod gathers its MPI world.")
    collector_port: Port = Field(22270, description="Declared for collectors, which only connect out.")
    coordinator: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    learner: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    collector: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    evaluator: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    inference: PodConfig = Field(PodConfig(), description=_FOR_ROLE)

    def pod(self, kind: str) -> PodConfig:
        """A role's own settings replace the common ones, but variables and volumes add to them."""
        own: PodConfig = getattr(self, kind)
        common = self.model_dump(include=set(PodConfig.model_fields))
        env = (self.env or {}) | (own.env or {})
        volumes = list(
            {one["mountPath"]: one for one in (*(self.volumes or ()), *(own.volumes or ()))}.values()
        )
        return PodConfig.model_validate(
            common | own.model_dump(exclude_none=True) | {"env": env, "volumes": volumes}
        )
