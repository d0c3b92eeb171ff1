"""The `train` command."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ...proto import Refused
from .console import show_progress, stderr
from .options import MOTION_HELP, EasySimulation, HoldOutMotion, LabelsFile, ScansDirectory

if TYPE_CHECKING:
    from torch import Tensor

    from ..training.loop import TrainingLoop

_LOG_INTERVAL_STEPS = 200
_FINE_TUNING_RATE_FACTOR = 0.2  # scales the default learning rate of a network that starts from trained weights
_BRAIN_MASK_LEARNING_RATE = 0.01


def run_train(
    out: Annotated[Path, Option(help="The model directory to write. An interrupted run in it is resumed.")],
    motion: Annotated[Path | None, Option(help=f"{MOTION_HELP} By default poses come from the shipped prior.")] = None,
    scans: ScansDirectory = None,
    labels: LabelsFile = None,
    brains: Annotated[
        Path | None, Option(help="A directory of NIfTI tissue segmentations of real brains, for the simulator.")
    ] = None,
    hold_out: Annotated[str, Option(help="Comma-separated exams of --scans to exclude from training.")] = "",
    hold_out_motion: HoldOutMotion = "",
    fine_tune: Annotated[bool, Option("--fine-tune", help="Start from the shipped weights.")] = False,
    start_from: Annotated[Path | None, Option(help="Start from the weights in this model directory.")] = None,
    teacher: Annotated[
        Path | None,
        Option(help="A model directory whose symmetry-averaged outputs are the targets where --scans have no labels."),
    ] = None,
    tracking_network: Annotated[
        bool, Option("--tracking-network", help="Add a small tracking network if the initial model has none.")
    ] = False,
    freeze_stem: Annotated[
        bool, Option("--freeze-stem", help="Keep the first layers of the initial weights, which makes steps faster.")
    ] = False,
    freeze_keypoint_network: Annotated[
        bool, Option("--freeze-keypoint-network", help="Make --steps train only the tracking network.")
    ] = False,
    network: Annotated[
        Literal["compact", "hourglass", "unet"],
        Option(help="The keypoint network's architecture. The last two are the paper's, at full resolution."),
    ] = "compact",
    width: Annotated[int, Option(min=4, max=128, help="Feature channels at the network's finest scale.")] = 16,
    recipe: Annotated[
        Literal["shipped", "paper"], Option(help="The targets, loss, augmentation and optimizer.")
    ] = "shipped",
    clear: EasySimulation = False,
    steps: Annotated[int, Option(min=0, help="Total training steps of the keypoint network.")] = 30000,
    close_up_steps: Annotated[
        int | None,
        Option(min=0, help="Steps of the refinement network. By default half of --steps, or 0 with --recipe paper."),
    ] = None,
    head_steps: Annotated[int | None, Option(min=0, help="Steps of the head network, with the same default.")] = None,
    brain_mask_steps: Annotated[
        int, Option(min=0, help="Final steps that train only the head network's brain mask, and change no pose.")
    ] = 0,
    batch_size: Annotated[int, Option(min=2, help="New crops per step of the keypoint network.")] = 6,
    patch: Annotated[int, Option(min=16, max=128, help="The side of a crop in voxels; a multiple of 8.")] = 64,
    learning_rate: Annotated[
        float | None,
        Option(min=0, help="By default 0.0025, or 0.005 with --recipe paper; a fifth of that from trained weights."),
    ] = None,
    real_share: Annotated[float, Option(min=0, max=1, help="The fraction of crops taken from real scans.")] = 0.25,
    decay_share: Annotated[
        float, Option(min=0.001, max=1, help="The final fraction of the steps, over which the learning rate decays.")
    ] = 0.5,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    workers: Annotated[int, Option(min=0, help="Data-loader processes, which run the simulator.")] = 1,
    repeats: Annotated[
        int, Option(min=1, max=32, help="Use each sample this often, in batches this many times as large, on a GPU.")
    ] = 1,
    compile_networks: Annotated[
        bool, Option("--compile", help="Compile the keypoint networks with torch.compile, which needs a C++ compiler.")
    ] = False,
) -> None:
    """Train the networks on simulated and real scans."""
    # torch's threads would otherwise spin on the cores that the data-loader processes need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from ...engines.networks.keypoint_network import NetworkConfig
    from ...engines.runtimes.registry import HEAD_FILE
    from ...tracker.manifest import DEFAULT_MODEL_DIRECTORY
    from ..io.labels.brain_segmentations import read_brain_segmentations
    from ..io.labels.datasets import read_labelled_scans
    from ..io.labels.joint_coord import read_motions
    from ..io.tables import exclude_exams
    from ..training.datasets import EasySyntheticDataset, RealDataset, SyntheticDataset
    from ..training.distillation import load_teacher_targets
    from ..training.head_trainer import BrainMaskTrainer, HeadTrainer
    from ..training.keypoint_trainer import KeypointTrainer
    from ..training.recipes import RECIPES, Recipe
    from ..training.refinement_trainer import RefinementTrainer

    start_from = start_from or (DEFAULT_MODEL_DIRECTORY if fine_tune else None)
    if (labels or teacher) and not scans:
        raise Refused(f"{'--labels' if labels else '--teacher'} needs --scans, the directory of the real scans")
    if patch % 8:
        raise Refused(f"--patch {patch} is not a multiple of 8, which the networks' three downsamplings require")
    for option, keeps_weights in (
        ("--freeze-stem", freeze_stem),
        ("--freeze-keypoint-network", freeze_keypoint_network),
        ("--steps 0", not steps),
    ):
        if keeps_weights and not start_from:
            raise Refused(f"{option} needs initial weights; pass --fine-tune or --start-from")
    real_scans = exclude_exams(read_labelled_scans(scans, labels) if scans else [], hold_out)
    motions = exclude_exams(read_motions(motion) if motion else [], hold_out_motion)
    dataset_class = EasySyntheticDataset if clear else SyntheticDataset
    synthetic = dataset_class(motions, read_brain_segmentations(brains) if brains else [])

    def select_learning_rate(default: float, has_initial_weights: bool) -> float:
        return learning_rate or default * (_FINE_TUNING_RATE_FACTOR if has_initial_weights else 1)

    def create_auxiliary_trainer[Trainer: (RefinementTrainer, HeadTrainer)](
        trainer_class: type[Trainer], requested_steps: int | None
    ) -> Trainer:
        initial_path = path if start_from and (path := start_from / trainer_class.onnx_file).exists() else None
        default_steps = steps // 2 if recipe == "shipped" else 0
        auxiliary_recipe = Recipe(
            default_steps if requested_steps is None else requested_steps,
            learning_rate=select_learning_rate(Recipe.learning_rate, initial_path is not None),
            real_fraction=real_share,
            decay_fraction=decay_share,
            repeats=repeats,
        )
        return trainer_class(out, auxiliary_recipe, device, initial_path)

    rate = select_learning_rate(RECIPES[recipe].learning_rate, start_from is not None)
    keypoint_recipe = RECIPES[recipe](steps, batch_size, rate, real_share, decay_share, patch, repeats)
    config = NetworkConfig(network, width, keypoint_recipe.gaussian_sd)
    keypoint_trainer = KeypointTrainer(out, keypoint_recipe, config, device, start_from, tracking_network)
    if freeze_stem:
        keypoint_trainer.freeze_stem()
    if freeze_keypoint_network:
        keypoint_trainer.freeze_keypoint_network()
    if compile_networks:
        keypoint_trainer.compile_networks()
    head_trainer = create_auxiliary_trainer(HeadTrainer, head_steps)
    trainers = keypoint_trainer, create_auxiliary_trainer(RefinementTrainer, close_up_steps), head_trainer

    teacher_targets = []
    if teacher:
        targets = load_teacher_targets(teacher, real_scans, out / "teacher_targets")
        teacher_targets = list(show_progress(targets, "running the teacher", len(real_scans)))
    real = RealDataset(real_scans, teacher_targets) if real_scans else None
    for trainer in trainers:
        if trainer is head_trainer:
            head_trainer.initialize_backbone(keypoint_trainer.network.layers)
        _log_losses(trainer.loop, trainer.loss_names, trainer.run_steps(synthetic, real, workers))
    for trainer in trainers:
        trainer.export_model()
    if brain_mask_steps:
        head_path = (out if (out / HEAD_FILE).exists() else DEFAULT_MODEL_DIRECTORY) / HEAD_FILE
        mask_recipe = replace(head_trainer.loop.recipe, steps=brain_mask_steps, learning_rate=_BRAIN_MASK_LEARNING_RATE)
        mask_trainer = BrainMaskTrainer(out, mask_recipe, device, head_path)
        _log_losses(mask_trainer.loop, mask_trainer.loss_names, mask_trainer.run_steps(synthetic, real, workers))
        mask_trainer.export_model()
    print(f"wrote the model of step {keypoint_trainer.loop.step} to {out}; use it with --model")


def _log_losses(loop: TrainingLoop, loss_names: tuple[str, ...], losses_by_step: Iterator[Tensor]) -> None:
    """Run the steps of `losses_by_step` with a progress bar, and print the mean losses at regular intervals."""
    import torch

    if loop.step:
        stderr.print(f"resuming {loss_names[0]} at step {loop.step}")
    recent_losses = []
    for losses in show_progress(losses_by_step, f"training {loss_names[0]}", max(loop.recipe.steps - loop.step, 0)):
        recent_losses.append(losses)
        if loop.step % _LOG_INTERVAL_STEPS == 0:
            means = zip(loss_names, torch.stack(recent_losses).mean(0).tolist(), strict=True)
            stderr.print(f"step {loop.step}: {', '.join(f'{name} {mean:.2f}' for name, mean in means)}")
            recent_losses.clear()
