"""KubeRay's manifests, against its API and that of Kubernetes."""

import json
import shlex
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray
import typer
import yaml

from psfluid.cli.main import app
from psfluid.cli.submit import require_lasting_outputs
from psfluid.cluster.placement import SERVER, TRAINER, misfit, needs_of
from psfluid.version import __version__

HERE = Path(__file__).parent
SCHEMA = yaml.safe_load((HERE / "kuberay.schema.yaml").read_text())


def manifest(name):
    return yaml.safe_load((HERE.parents[1] / "deploy" / "kuberay" / f"{name}.yaml").read_text())


def cluster_of(resource):
    return resource["spec"].get("rayClusterSpec", resource["spec"])


def templates_of(resource):
    cluster, submitter = cluster_of(resource), resource["spec"].get("submitterPodTemplate")
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    return [group["template"] for group in groups] + ([submitter] if submitter else [])


def validate(resource):
    jsonschema.validate(resource, SCHEMA)
    for template in templates_of(resource):
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": template}
        kubernetes_validate.validate(pod, "1.33", strict=True)


def node_of(group):
    """The Ray resources of a group's pods. KubeRay puts `resources` on a shell's command line as it is."""
    [marks] = shlex.split(group["rayStartParams"]["resources"])
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    return json.loads(marks) | {"CPU": int(limits["cpu"]), "GPU": int(limits.get("nvidia.com/gpu", 0))}


@pytest.mark.parametrize("name", ["ray-cluster", "ray-job"])
def test_a_manifest_is_valid_and_names_these_versions(name):
    validate(resource := manifest(name))
    assert ray.__version__.startswith(cluster_of(resource)["rayVersion"].rpartition(".")[0] + ".")
    images = {template["spec"]["containers"][0]["image"] for template in templates_of(resource)}
    assert images <= {f"psfluid:{__version__}", f"psfluid:{__version__}-gpu"}


@pytest.mark.parametrize("name", ["ray-cluster", "ray-job"])
def test_no_node_looks_for_a_tpu_which_would_ask_the_clouds_metadata(name):
    cluster = cluster_of(manifest(name))
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        assert node_of(group)["TPU"] == 0


def test_a_misspelled_field_is_caught_in_either_api():
    resource = manifest("ray-cluster")
    resource["spec"]["workerGroupSpecs"][0]["replica"] = 2
    with pytest.raises(jsonschema.ValidationError):
        validate(resource)
    resource = manifest("ray-cluster")
    templates_of(resource)[1]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.utils.ValidationError, match="volumeMount"):
        validate(resource)


def test_the_jobs_command_parses_and_fits_its_cluster():
    job = manifest("ray-job")
    command = shlex.split(job["spec"]["entrypoint"])
    require_lasting_outputs(command)
    flags = typer.main.get_command(app).commands[command[1]].make_context(command[1], command[2:]).params
    nodes = [node_of(group) for group in cluster_of(job)["workerGroupSpecs"] for _ in range(group["replicas"])]
    servers, trainers = needs_of(flags["pservers"], flags["trainers"], 0, nodes)
    assert misfit((servers, trainers), nodes) is None
    assert (servers.each, trainers.each) == ({"CPU": 1, SERVER: 1}, {"CPU": 1, TRAINER: 1})


def test_each_pod_of_the_gpu_group_holds_one_gpu_trainer():
    nodes = [node_of(group) for group in manifest("ray-cluster")["spec"]["workerGroupSpecs"]]
    _, trainers = needs_of(1, 1, 1, nodes)
    assert [trainers.room(node) for node in nodes] == [0, 0, 1]
