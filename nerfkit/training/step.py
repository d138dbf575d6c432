"""The training step, for every model and backend, and any number of ranks."""

from nerfkit.models.base import Representation
from nerfkit.models.schedule import Schedule, StepPlan, StepResult
from nerfkit.rays.batch import Batch
from nerfkit.rays.output import checked_output
from nerfkit.training.corrections import Corrections
from nerfkit.training.losses import ExtraLoss, loss_terms
from nerfkit.training.optimizer import Optimizer
from nerfkit.training.runner import StepRunner


def train_step(
    model: Representation,
    schedule: Schedule,
    plan: StepPlan,
    corrections: Corrections,
    optimizer: Optimizer,
    runner: StepRunner,
    extra_loss: ExtraLoss | None = None,
) -> StepResult:
    """Add up the loss's gradient over the schedule's batches and over the ranks, and update the parameters.

    On a GPU, `runner` replays the two inner functions as CUDA graphs, so they must not read a tensor's value.
    """

    def forward_backward(batch: Batch) -> None:
        with runner.inner_phase("forward"):
            batch = corrections.correct_poses(batch)
            output = checked_output(model.get_outputs(batch), batch)
            if output.valid is not None:
                batch = batch.only(output.valid)
            corrections.correct_exposure(output, batch)
            losses = loss_terms(model, output, batch, extra_loss)
        with runner.inner_phase("backward"):
            share = len(batch) / plan.rays
            optimizer.backward(sum(losses.values()) * share)
            errors = runner.totals.add(batch, output, losses, share)
            schedule.record(batch, output, errors)

    def update() -> None:
        loss_scale = optimizer.scale.clone()
        is_finite = optimizer.step(runner.totals.checksum())  # a step that is not finite changes nothing
        corrections.keep_gradient(loss_scale, is_finite)
        schedule.finish_step(is_finite)
        runner.totals.finish(is_finite)

    runner.for_each_batch(plan, forward_backward)
    return runner.all_reduce_and_update(plan, update)
