"""TFDS builders for vehicles in aerial images. Importing this package registers them. They need no TensorFlow."""

from ossd_datasets.dlr_munich import DlrMunich
from ossd_datasets.labelled_folder import LabelledFolder
from ossd_datasets.synthetic_scenes import SyntheticScenes
from ossd_datasets.turntable import Turntable
from ossd_datasets.vedai import Vedai

__all__ = ["DlrMunich", "LabelledFolder", "SyntheticScenes", "Turntable", "Vedai"]
