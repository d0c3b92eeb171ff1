"""Replay of one job into its output files, and parallel execution of many."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path
from threading import Thread
from typing import Any

from ...proto import Control, Pose, Refused, SliceImage, Volume
from ...tracker import Tracker, TrackingResult, load_tracker
from ...tracker.body.model import DEFAULT_BODY_PATH
from ...tracker.manifest import DEFAULT_MODEL_DIRECTORY
from ..io.plans import read_plan
from ..io.prefetch import prefetch_items
from ..io.provenance import InputIdentity, Provenance, compute_digest
from ..io.replay_jobs import ReplayJob
from ..io.series import Overrides, SeriesSource, get_file_grid, get_recorded_body_model
from ..io.series_reader import SeriesReader
from .exports.output_set import OutputSet
from .exports.result_writer import ResultWriter
from .replay import Replayer


@dataclass(frozen=True)
class JobRunner:
    """The options of one `replay` command, which apply to each of its jobs. It can be sent to a worker process."""

    formats: set[str]
    overrides: Overrides
    one_series: bool | None
    pick: int | None
    plan: Path | None
    model: Path | None
    body: Path | None
    engine: str
    symmetry_count: int
    look_ahead: bool
    is_batch: bool
    force: bool
    create_reader: Callable[[SeriesSource, Overrides], SeriesReader]
    print_message: Callable[[str], None]

    def run_job(self, job: ReplayJob, poses_path: Path) -> None:
        """Track `job` and write `poses_path` and its exports, unless they are up to date.

        Raise `Refused` if nothing could be written or, after writing the rest, if a volume or an export failed.
        """
        if not job.files[0].exists():
            raise Refused(f"{job.path} does not exist")
        overrides = self.overrides
        if overrides.gestational_weeks is None:
            overrides = replace(overrides, gestational_weeks=job.find_gestational_weeks())
        outputs = OutputSet(poses_path, self._describe_job(job, overrides), is_batch=self.is_batch, force=self.force)
        if outputs.reuse_if_up_to_date():
            self.print_message(f"skipped {job.path}: {poses_path} is already complete")
            return
        source = job.open_source()
        reader = self.create_reader(source, overrides)
        writer = ResultWriter(poses_path, outputs.formats)
        inputs = [job.path, self.plan, self.body]
        outputs.check_paths(writer.paths, inputs)
        recorded_body = None if self.body else get_recorded_body_model(source)
        plan = read_plan(self.plan) if self.plan else None
        tracker = self.load_tracker().average_symmetries(self.symmetry_count)
        replayer = Replayer(tracker, plan, recorded_body, look_ahead=self.look_ahead)

        # One thread reads, a second tracks, and this one writes.
        tracked_results = prefetch_items(_track_volumes(replayer, reader, writer.needs_brain_masks))
        with writer, closing(tracked_results):
            for result, volume, slice_images in tracked_results:
                for image in slice_images:
                    writer.add_slice_image(image)
                writer.add_tracking_result(result, volume, get_file_grid(source, volume))
            begin_writing = partial(outputs.begin_writing, inputs=inputs)
            summary = writer.finalize_outputs(
                reader.errors, reader.unreadable_indices, reader.skipped_indices, begin_writing
            )
        outputs.finish_writing()
        if writer.export_errors:
            raise Refused(f"{writer.export_errors[0]}; {summary}")
        self.print_message(summary)
        if comparison := replayer.format_recording_comparison():
            self.print_message(comparison)
        reader.raise_if_errors()

    def load_tracker(self) -> Tracker:
        """Return the tracker, which each process loads once."""
        return _load_cached_tracker(self.model, self.engine, self.body, self._common_settings["model_sha256"])

    @cached_property
    def _common_settings(self) -> dict[str, Any]:
        model_files = [self.model or DEFAULT_MODEL_DIRECTORY, self.body or DEFAULT_BODY_PATH]
        return {
            "version": version("fetaltrack"),
            "model_sha256": compute_digest(filter(Path.exists, model_files)),
            "engine": self.engine,
            "symmetries": self.symmetry_count,
            "look_ahead": self.look_ahead,
            "plan_sha256": self.plan and compute_digest([self.plan]),
            "one_series": self.one_series,
            "pick": self.pick,
        }

    def _describe_job(self, job: ReplayJob, overrides: Overrides) -> Provenance:
        job_settings = {
            "sidecars_sha256": compute_digest(job.list_sidecars()),
            "series": overrides.series,
            "tr_s": overrides.tr_s,
            "gestational_weeks": overrides.gestational_weeks,
        }
        identity = InputIdentity.from_files(job.files)
        return Provenance(
            identity, self._common_settings | job_settings, sorted(self.formats), job.read_cohort_columns()
        )


def run_in_processes(tasks: Sequence[Callable[[], None]], process_count: int) -> Iterator[Callable[[], None]]:
    """Start `tasks` in `process_count` processes, and yield for each a function that waits and raises its error."""
    context = multiprocessing.get_context("spawn")
    worker_numbers = context.SimpleQueue()
    for worker_number in range(process_count):
        worker_numbers.put(worker_number)
    executor = ProcessPoolExecutor(process_count, context, _initialize_worker, (worker_numbers, process_count))

    def wait_for_result(future: Any) -> None:
        try:
            future.result()
        except BrokenExecutor as error:
            raise Refused("a worker process was killed, perhaps for lack of memory; use fewer --jobs") from error

    try:
        yield from [partial(wait_for_result, executor.submit(task)) for task in tasks]
    finally:
        executor.shutdown(cancel_futures=True)


def _initialize_worker(worker_numbers: Any, process_count: int) -> None:
    """Give this worker its own cores, because spinning inference threads slow down a shared core."""
    worker_number = worker_numbers.get()
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker_number % len(cores) :: process_count])
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker when its parent is killed, so that it cannot write at the same time as a restarted batch."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@cache
def _load_cached_tracker(model: Path | None, engine: str, body: Path | None, model_sha256: str) -> Tracker:
    """Load a tracker. `model_sha256` is only part of the cache key."""
    return load_tracker(model, engine, body)


def _track_volumes(
    replayer: Replayer, reader: SeriesReader, needs_brain_masks: bool
) -> Iterator[tuple[TrackingResult, Volume, list[SliceImage]]]:
    """Yield the result of each volume of `reader`, the volume, and the slice images since the previous volume."""
    slice_images_by_volume: deque[list[SliceImage]] = deque([[]])  # the last list is that of the next volume

    def read_items() -> Iterator[Volume | SliceImage | Control | Pose]:
        for item in reader:
            if isinstance(item, SliceImage):
                slice_images_by_volume[-1].append(item)
            elif isinstance(item, Volume):
                slice_images_by_volume.append([])
            yield item

    results = replayer.track_series(read_items())
    for result, volume in _compute_brain_masks(results) if needs_brain_masks else results:
        yield result, volume, slice_images_by_volume.popleft()


def _compute_brain_masks(results: Iterator[tuple[TrackingResult, Volume]]) -> Iterator[tuple[TrackingResult, Volume]]:
    """Run the deferred brain mask network of each of `results` now, because only one thread may use a network."""
    for result, volume in results:
        if result.compute_brain_mask_logits:
            get_logits = cache(result.compute_brain_mask_logits)
            get_logits()
            result = replace(result, compute_brain_mask_logits=get_logits)
        yield result, volume
