"""This module holds the config's `kubernetes` section. Only a run on Kubernetes reads it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from hpcrl.config.fields import Count, Port, Section, Size

_AS_TEXT = BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)
Quantity = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|k|[MGTP]|[KMGTP]i)?$"), _AS_TEXT]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]


class PodConfig(Section):
    """The settings of a pod, given for all pods or for those of one role."""

    image: str | None = Field(None, pattern=r"^\S+$", description="Image with hpcrl and your env.")
    pull_secret: Name | None = Field(None, description="A Secret for the image's registry.")
    cpu: Quantity | None = Field(None, description="Cores that a pod requests, such as `2` or `500m`.")
    memory: Quantity | None = Field(None, description="A pod's request and limit, such as `8Gi`.")
    gpus: Count | None = Field(None, description="A pod's GPUs. Default: what the plan gives its processes.")
    gpu_resource: str | None = Field(
        None,
        pattern=r"^[-a-z0-9.]+/[-\w.]+$",
        description="The cluster's name for a GPU, such as `amd.com/gpu`. Default: `nvidia.com/gpu`.",
    )
    node_selector: dict[str, str] | None = Field(None, description="Labels that a pod's node must have.")
    tolerations: list[dict[str, JsonValue]] | None = Field(None, description="As in a pod's spec.")
    priority_class: Name | None = Field(None, description="A pod's `priorityClassName`.")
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


_FOR_ROLE = "Overrides any of the keys from `image` to `volumes` for this role's pods."


class KubernetesConfig(PodConfig):
    """The settings of a run on Kubernetes. The inherited keys apply to all pods."""

    volume_claim: Name | None = Field(None, description="A volume claim that all pods can write the run to.")
    namespace: Name | None = Field(None, description="Default: that of the kubeconfig's context.")
    python: str = Field("python", description="The Python command in the image.")
    run_as_user: Count | None = Field(None, description="The pods' user id. Default: the image's.")
    run_as_group: Count | None = Field(None, description="The pods' group id. Default: `run_as_user`.")
    fs_group: Count | None = Field(
        None, description="The group id to which Kubernetes gives the claim's files."
    )
    grace_seconds: Size = Field(120, description="Time that an evicted pod gets to save.")
    cleanup: Literal["workers", "all", "none"] = Field(
        "workers", description="Which pods to delete at the end. `workers` keeps the coordinator's log."
    )
    aggregator_port: Port = Field(22272, description="Port at which a learner group's pods meet for MPI.")
    collector_port: Port = Field(22270, description="Port that collector pods declare but do not use.")
    coordinator: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    learner: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    collector: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    evaluator: PodConfig = Field(PodConfig(), description=_FOR_ROLE)
    inference: PodConfig = Field(PodConfig(), description=_FOR_ROLE)

    def pod(self, kind: str) -> PodConfig:
        """Returns a role's pod settings. Its own replace the common ones, but env and volumes are merged."""
        own: PodConfig = getattr(self, kind)
        common = self.model_dump(include=set(PodConfig.model_fields))
        env = (self.env or {}) | (own.env or {})
        volumes = list(
            {one["mountPath"]: one for one in (*(self.volumes or ()), *(own.volumes or ()))}.values()
        )
        return PodConfig.model_validate(
            common | own.model_dump(exclude_none=True) | {"env": env, "volumes": volumes}
        )
