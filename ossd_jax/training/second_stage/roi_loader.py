"""Generates proposals on the training images, and loads batches of their RoI crops."""

import dataclasses
from collections.abc import Iterable, Sequence

import grain
import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from ossd_jax.errors import InputError
from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.weights import Weights
from ossd_jax.records import Detections, Labels
from ossd_jax.training.augment import AugmentConfig
from ossd_jax.training.examples import ExampleCache, ExampleRef
from ossd_jax.training.photometric import jitter_photometry
from ossd_jax.training.pseudo_labels import fit_rotated_boxes
from ossd_jax.training.second_stage import CROPS_PER_IMAGE
from ossd_jax.training.second_stage.roi_sampling import Proposals, RoiSample, create_roi_batch, label_proposals
from ossd_jax.training.step import Batch
from ossd_jax.training.weak_labels import WeakLabels

_BACKGROUND_LABEL = WeakLabels.from_labels(
    Labels(boxes=np.ones((1, 5)), classes=np.zeros(1, int), front_known=np.zeros(1, bool), ignore=np.ones(1, bool))
)


def _generate_proposals(
    detector: Detector, record: ExampleRef, gsd: float, rng: np.random.Generator
) -> tuple[Proposals, WeakLabels]:
    """Returns the proposals in the image of `record` and in an augmented copy, and the labels that they index.

    The augmented copy provokes the errors that `detector` makes on unseen imagery. The refiner needs orientations, so
    `detector` orients the labels that are still extents, and those that it misses are ignored.
    """
    image = record.load().image
    scale_factors = (record.gsd / gsd,) * 2
    detections = detector.run_first_stage(image, scale_factors, CascadeConfig.proposal_score)
    augmented_image = jitter_photometry(image, rng)
    augmented_detections = detector.run_first_stage(augmented_image, scale_factors, CascadeConfig.proposal_score)
    labels = fit_rotated_boxes(WeakLabels.from_labels(record.labels), detections)
    labels = dataclasses.replace(labels, ignore=labels.ignore | labels.is_extent)
    return label_proposals(Detections.concatenate([detections, augmented_detections]), labels), labels


class RoiLoader:
    """Loads batches of RoI crops that depend only on the seed and the step.

    Args:
        records: The training images.
        config: The training config.
        proposer: The detector whose first stage generates the proposals.
        refiner: The network that the crops are for.
    """

    def __init__(
        self, records: Sequence[ExampleRef], config: ConfigDict, *, proposer: Weights, refiner: Weights
    ) -> None:
        assert refiner.config.input_shape
        self._records = records
        self._seed = config.seed
        self._gsd = config.model.gsd
        self._crop_shape = refiner.config.input_shape
        self._margins = refiner.cascade.roi_margins
        self._images_per_batch = config.refiner.batch_size // CROPS_PER_IMAGE
        self._augment = dataclasses.replace(AugmentConfig(**config.augment), restyle=config.refiner.restyle)
        self._load_example = ExampleCache(refiner.cascade.finest_source * self._gsd)

        detector = Detector(dataclasses.replace(proposer, refiner=None))
        rng = np.random.default_rng(config.seed)
        progress = tqdm(records, "generating proposals", leave=False, disable=None)
        self._proposals = [_generate_proposals(detector, record, self._gsd, rng) for record in progress]
        image_weights = np.array([proposals.sampling_weights.sum() for proposals, _ in self._proposals])
        image_weights *= [record.sampling_weight for record in records]
        if not image_weights.any():
            raise InputError("the first stage generates no proposals for the refiner to train on; increase steps")
        self._image_probabilities = image_weights / image_weights.sum()

    def _sample_rois(self, record_index: int, rng: np.random.Generator) -> RoiSample:
        record = self._records[record_index]
        proposals, labels = self._proposals[record_index]
        example = self._load_example(record)
        probabilities = proposals.sampling_weights / proposals.sampling_weights.sum()
        rows = rng.choice(len(proposals.boxes), CROPS_PER_IMAGE, p=probabilities)
        # The label index -1 selects the appended background label.
        ground_truth = WeakLabels.concatenate([labels, _BACKGROUND_LABEL])[proposals.label_indices[rows]]
        to_model_pixels = np.array([record.gsd / self._gsd] * 4 + [1])
        return RoiSample(
            image=example.image,
            scale=example.scale * self._gsd / record.gsd,
            boxes=proposals.boxes[rows] * to_model_pixels,
            ground_truth=ground_truth.replace_boxes(ground_truth.boxes * to_model_pixels),
        )

    def _create_batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self._seed, step, jax.process_index()])
        image_count = self._images_per_batch // jax.process_count()
        record_indices = rng.choice(len(self._records), image_count, p=self._image_probabilities)
        samples = [self._sample_rois(index, rng) for index in record_indices]
        return create_roi_batch(samples, rng, shape=self._crop_shape, margins=self._margins, config=self._augment)

    def iterate_batches(self, start_step: int, *, stop_step: int, thread_count: int = 1) -> Iterable[Batch]:
        """Yields this process's shard of the batches from `start_step` to `stop_step`, in `thread_count` threads."""
        batches = grain.MapDataset.source(range(start_step, stop_step)).map(self._create_batch)
        options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=2 * thread_count)
        return batches.to_iter_dataset(options)
