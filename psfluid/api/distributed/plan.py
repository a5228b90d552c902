"""The job that a cluster script describes. Every role works it out for itself, from its own copy of the Program."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from psfluid.ir.program import OpDesc, ProgramDesc, Role
from psfluid.ir.text import OperatorError
from psfluid.passes.prune import needed
from psfluid.passes.split import Merge, Split, without_outputs
from psfluid.passes.split.flat import Flat, downstream
from psfluid.ps.job import Job, Shape


@dataclass(frozen=True)
class Plan:
    """A job whose seed may still be 0, and what a script needs besides."""

    job: Job
    ops: list[OpDesc]  # those of the Program that was split
    names: Mapping[str, str]  # what the trainer's block calls the last value of each overwritten variable
    outline: str  # a line for each thing that all roles must agree on


def plan(program: ProgramDesc, startup: ProgramDesc, loss: str, shape: Shape) -> Plan:
    """Split `program`. As in Fluid, the state of its metrics stays with each trainer, which can reset it by hand."""
    training = needed(program.main.ops, [loss], lambda op: op.role is not Role.FORWARD)
    shared = without_outputs(program, startup)
    shared.main.ops, metrics = _without_metrics(shared, training)
    split = _averaging_split(shared, loss, shape)
    made = {name for op in split.trainer.main.ops for name in op.writes}
    names = {name: value for name, value in Flat(shared).latest.items() if value in made}
    for name in made & program.main.vars.keys():  # a persistable loss is to be in each trainer's Scope
        split.trainer.main.vars[name].persistable = program.main.vars[name].persistable
    for op in metrics:
        split.trainer.main.ops.append(op.renamed(lambda name: names.get(name, name), str))
        names.update({name: name for name in op.writes})
    job = Job(split, shape, startup.copy(), startup.random_seed)
    return Plan(job, list(program.main.ops), names, _outline(job, training))


def _without_metrics(program: ProgramDesc, training: list[OpDesc]) -> tuple[list[OpDesc], list[OpDesc]]:
    """The other operators, and those that come from state which training neither reads nor writes."""
    ops, variables = program.main.ops, program.main.vars
    used = {name for op in training for name in op.reads + op.writes}
    own = [name for op in ops for name in op.writes if variables[name].persistable and name not in used]
    measured = downstream(ops, own)
    metrics = dict.fromkeys(op for op in ops if not measured.isdisjoint(op.writes + op.reads))
    return [op for op in ops if op not in metrics], list(metrics)


def _averaging_split(program: ProgramDesc, loss: str, shape: Shape) -> Split:
    """Fluid averages the trainers' gradients whatever the loss, and its scripts' learning rates count on that."""
    try:
        exact = shape.split(program, loss)
    except OperatorError:
        return shape.split(program, loss, "mean")
    means = [op.attrs["mean"] for op in exact.trainer.main.ops if op.type == "join"]
    if not means and exact.loss_merge is Merge.MEAN:
        return exact
    averaged = shape.split(program, loss, "mean")
    # A sum already weighs as much as its batch.
    return averaged if means and all(means) else replace(averaged, weight="")


def _outline(job: Job, training: list[OpDesc]) -> str:
    """It leaves out the names of temporary variables, since a script may build more on one role than on another."""
    shape, split = job.shape, job.split
    lines = [f"{shape.trainers} trainer(s)", f"{shape.servers} server(s)", f"{shape.mode} mode"]
    lines += [f"{name}: {var.type}" for name, var in sorted(split.state.items())]
    lines += [f"the update {op.type}{dict(op.attrs) or ''}" for op in split.server.main.ops]
    lines += [f"the operator {op.type}" for op in training if op.role is Role.FORWARD]
    return "\n".join([*lines, *(f"the push of {name}" for name in sorted(split.pushed))])
